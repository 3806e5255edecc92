/* Collectives whose inputs all lie in the ranks' arenas. They are read there, and nothing is staged. */
#pragma once

#include "collectives.h"

/* This follows from the call alone. */
bool can_run_in_place(const struct plugshm *group, const struct collective *collective);
/* How many ranks have lent their input in this round. */
int count_lenders(const struct plugshm *group);
/* Finds every rank's input, or fails the group. */
void borrow_inputs(struct plugshm *group, const struct collective *collective);
/* Does one piece. After the last, the collective is RETURNING. */
size_t work_in_place(struct plugshm *group, struct collective *collective);
void unmap_arenas(struct plugshm *group);
