/* Which thread advances a group's operations: a caller while there is one, and otherwise the group's own. */
#pragma once

#include "group.h"

/* What a caller is there for: a message, or else all collectives up to a ticket. */
struct goal {
    struct message *message;
    int64_t ticket;
};

void group_lock(struct plugshm *group);
void group_unlock(struct plugshm *group);

/* Returns 0 or an error number. */
int progress_start_thread(struct plugshm *group);
void progress_stop_thread(struct plugshm *group);

/* These need the lock. They may let go of it in between. */
bool is_reached(const struct plugshm *group, struct goal goal);
void progress_briefly(struct plugshm *group);
void progress_until(struct plugshm *group, struct goal goal, int microseconds);
void note_who_is_gone(struct plugshm *group);
