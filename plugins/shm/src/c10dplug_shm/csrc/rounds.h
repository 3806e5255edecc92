/* The rounds in which collectives run.
 *
 * In a round each rank writes to its own slot, all meet, and each reads the others' slots. Rounds alternate between two
 * sets of slots. A set is written again only after the next meeting, which nobody reaches while still reading.
 *
 * A rank puts up as many of its small collectives as fit, each with its call. The round serves as many as all ranks
 * have put up, and the rest are put up again. No rank reads a peer's data before it has seen that all calls are equal,
 * so its own sizes hold for every slot.
 */
#pragma once

#include "group.h"

/* Returns false if that failed the group. */
bool rounds_queue(struct plugshm *group, const struct plugshm_request *request);
size_t rounds_advance(struct plugshm *group);
/* False if the peers have all that they need from this rank, and what is left takes a caller no time. */
bool rounds_are_urgent(const struct plugshm *group);
/* Returns a rank that is gone and has not come to the meeting, or NOBODY. */
int round_misses(const struct plugshm *group);
