/* How ranks wake each other. Each has a bell in the table.
 *
 * Whoever publishes something that a rank may be waiting for rings its bell afterwards. A thread reads the bell before
 * it looks for work, and sleeps only while the bell still reads the same. So no news is missed.
 */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { LINE = 128 }; /* A cache line on some Arm cores, and the pair that x86 fetches together. */

/* What a ring is about. It wakes the group's own thread only if that listens for the topic. */
enum { QUIETLY = 0, ROUNDS = 1, MESSAGES = 2 };

struct bell {
    alignas(LINE) _Atomic uint32_t rings; /* Twice their number, plus 1 if a thread sleeps on it. */
    _Atomic uint32_t topics;
    _Atomic uint32_t knocks;   /* The group's own thread sleeps on this. */
    _Atomic uint32_t has_left; /* In good order, unlike a rank that died or failed. */
    /* 0 while the rank takes part, and then the ticket of the first collective that it did not finish. It has a line of
     * its own, which stays in the peers' caches. */
    alignas(LINE) _Atomic int64_t gave_up_at;
    _Atomic int32_t core; /* Where the rank last began to wait, plus 1. It seldom changes. */
};

int64_t nanoseconds_now(void);

uint32_t bell_read(struct bell *bell);
void bell_ring(struct bell *bell, uint32_t topic);
/* These two return whether it rang before the deadline. The second lets other threads have the core meanwhile. */
bool bell_spin(struct bell *bell, uint32_t seen, int64_t deadline);
bool bell_yield(struct bell *bell, uint32_t seen, int64_t deadline);
/* May return early. */
void bell_sleep(struct bell *bell, uint32_t seen, int64_t deadline);

void bell_knock(struct bell *bell);
void bell_await_knock(struct bell *bell, uint32_t knocks);
