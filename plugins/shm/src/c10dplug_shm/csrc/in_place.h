/* Collectives whose inputs all lie in the ranks' arenas. They are read there, and nothing is staged.
 *
 * In an all-reduce each rank reduces one share into its own tensor, and copies the other shares from the peers'
 * tensors. It counts the pieces that are ready in its slot, so that peers copy each while it is in the cache, with no
 * meeting.
 */
#pragma once

#include "collectives.h"

/* This follows from the call alone. */
bool can_run_in_place(const struct plugshm *group, const struct collective *collective);
/* How many ranks have lent their input in this round. */
int count_lenders(const struct plugshm *group);
/* Finds every rank's input, or fails the group. */
void borrow_inputs(struct plugshm *group, const struct collective *collective);
/* Does one piece, or returns 0. After the last, the collective is RETURNING. */
size_t work_in_place(struct plugshm *group, struct collective *collective);
/* Whether this rank cannot go on before that one has. */
bool awaits_piece_of(const struct plugshm *group, const struct collective *collective, int rank);
