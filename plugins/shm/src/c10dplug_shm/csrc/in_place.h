/* Collectives whose inputs all lie in the ranks' arenas. They are read there, and nothing is staged.
 *
 * In an all-reduce each rank reduces one share, and writes it to all. Were each to fetch the shares itself, twice as
 * many cache lines would change cores. No flag can stop a peer that is paused in the middle of such a write, so a rank
 * that fails gives its tensor new pages, and leaves the old ones to its peers. The tensor's edges share their pages
 * with other data, so no peer writes there: each rank reduces them by itself.
 */
#pragma once

#include "collectives.h"

/* This follows from the call alone. */
bool can_run_in_place(const struct plugshm *group, const struct collective *collective);
/* How many ranks have lent their input in this round. */
int count_lenders(const struct plugshm *group);
/* Finds every rank's input, or fails the group. */
void borrow_inputs(struct plugshm *group, struct collective *collective);
/* Does one piece. After the last, the collective is RETURNING. */
size_t work_in_place(struct plugshm *group, struct collective *collective);
/* When all ranks are done with each other's inputs. */
void finish_in_place(const struct plugshm *group, const struct collective *collective);
/* Cuts off a tensor that peers may still write to. Its values are lost. */
void take_back(const struct plugshm *group, const struct collective *collective);
