/* Sends and receives.
 *
 * A short message is sent unasked, inside its record, while the receiver has room to keep it. Any other is offered,
 * accepted once a receive matches it, and then carried on the sender's trays. A rank with a message pending reads every
 * record that comes, so one that nobody wants yet holds up no other.
 */
#pragma once

#include "group.h"

struct message {
    struct link link; /* It is always in one list, which says how far it is. */
    bool is_outgoing, has_ended;
    int peer;
    uint32_t tag;
    struct plugshm_signature signature;
    const char *source;
    char *target;
    size_t bytes, done;
    uint64_t offer; /* Its number among the sender's offers to this receiver. */
};

void messages_init(struct plugshm *group);
void messages_free(struct plugshm *group);

/* Returns NULL if that failed the group. */
struct message *messages_queue(struct plugshm *group, struct message wanted);
size_t messages_advance(struct plugshm *group);
/* Frees a message that has ended, and returns its peer. */
int message_collect(struct message *message);
/* Returns a rank that is gone and without which the message is not to be expected, or NOBODY. */
int message_misses(const struct plugshm *group, const struct message *message);
