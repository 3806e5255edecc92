/* One rank's private state. The group's lock guards all that changes after plugshm_open. */
#pragma once

#include <pthread.h>

#include "list.h"
#include "table.h"

enum { TAG_BUCKETS = 256, NOBODY = -1 };

/* A function that advances operations never waits. It returns roughly how many bytes it moved, at least this many if
 * it did anything, and 0 if it can do nothing until a peer does. */
enum { SOME_WORK = 256 };

/* The part of a peer's arena that is mapped here. */
struct window {
    char *base;
    size_t start, bytes;
};

struct peer {
    struct plugshm_member descriptors;
    bool is_gone;

    struct window window;
    size_t lent; /* Where its input of the collective that runs in place starts in its arena. */

    uint64_t written, read; /* This rank's own counts of the two channels. */
    uint64_t sent_unasked, delivered, offers;
    struct link unannounced, sending, unaccepted, receiving; /* Messages, in the order in which they move on. */
};

struct plugshm {
    int rank, size;
    struct table table;
    struct bell *bell;
    struct peer *peers;
    struct plugshm_failure failure;
    struct plugshm_signature *signatures; /* By rank, for plugshm_explain. */
    unsigned forks;                       /* How many lay behind the process that opened it. */

    /* progress.c */
    pthread_mutex_t turnstile, lock;
    pthread_t thread;
    bool spins, is_closing;
    int attendants;  /* The callers that are advancing operations, or sleeping until they can. */
    uint32_t seen;   /* The bell before the last advance. */
    bool is_settled; /* Whether that advance found nothing to do. */
    struct pollfd *sockets;
    int64_t next_look; /* At the sockets, by a sender. */

    /* rounds.c */
    struct link collectives;
    int64_t queued, finished;
    uint64_t round;
    size_t fused, fused_bytes; /* What this rank has put up in the round. 0 between rounds. */
    const void **operands;     /* Room for one of each rank. */

    /* in_place.c */
    size_t page_bytes;
    char *edges; /* Room for two pages. */

    /* messages.c */
    size_t pending_messages;
    struct link expected[TAG_BUCKETS], unexpected[TAG_BUCKETS], offered[TAG_BUCKETS], ended;
    int tray_users[TRAYS];
};

static inline bool has_failed(const struct plugshm *group) { return group->failure.cause != PLUGSHM_HEALTHY; }

/* Tells the peers that this rank finishes no further collective. */
static inline void give_up(struct plugshm *group) { atomic_store(&group->bell->gave_up_at, group->finished + 1); }

/* Keeps the first failure, puts this rank's tensors out of its peers' reach, and wakes those who wait. */
void fail(struct plugshm *group, struct plugshm_failure failure);

static inline void fail_for(struct plugshm *group, enum plugshm_cause cause, int peer) {
    fail(group, (struct plugshm_failure){.cause = (int32_t)cause, .peer = peer});
}

static inline void fail_with_error(struct plugshm *group, int number) {
    fail(group, (struct plugshm_failure){.cause = PLUGSHM_SYSTEM, .error_number = number});
}
