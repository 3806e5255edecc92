#include "rounds.h"

#include <string.h>

#include "collectives.h"
#include "in_place.h"

enum { LEISURELY_BYTES = 32 << 10 };

static struct slot *slot(const struct plugshm *group, int rank) { return slot_of(&group->table, group->round, rank); }

static struct collective *after(const struct plugshm *group, const struct collective *collective) {
    return list_next(&group->collectives, &collective->link);
}

bool rounds_queue(struct plugshm *group, const struct plugshm_request *request) {
    struct collective *collective = collective_create(group, request);
    if (!collective) return false;
    if (request->lent != PLUGSHM_NOT_LENT && can_run_in_place(group, collective)) collective->stage = LENDING;
    list_append(&group->collectives, &collective->link);
    group->queued++;
    return true;
}

static void finish(struct plugshm *group, struct collective *collective) {
    list_remove(&collective->link);
    free(collective);
    group->finished++;
}

static bool has_arrived(const struct plugshm *group, int rank) {
    return atomic_load(&slot(group, rank)->round) == group->round;
}

static bool all_have_arrived(const struct plugshm *group) {
    for (int rank = 0; rank < group->size; rank++)
        if (!has_arrived(group, rank)) return false;
    return true;
}

int round_misses(const struct plugshm *group) {
    for (int rank = 0; rank < group->size; rank++)
        if (group->peers[rank].is_gone && !has_arrived(group, rank)) return rank;
    return NOBODY;
}

static int64_t gave_up_at(const struct plugshm *group, int rank) {
    return atomic_load(&bell_of(&group->table, rank)->gave_up_at);
}

/* Asked after giving up. A peer starts on the inputs only when it has seen that all have arrived, that they agree, and
 * then that none has given up. So when a rank is merely late, the others keep their values. */
static bool peers_may_write(const struct plugshm *group, const struct collective *first) {
    if (!first || first->stage == STAGING || group->failure.cause == PLUGSHM_CALLS_DIFFER) return false;
    if (first->stage == LENDING && !(group->fused && all_have_arrived(group))) return false;
    bool is_any_active = false;
    for (int rank = 0; rank < group->size; rank++) is_any_active |= !gave_up_at(group, rank);
    return is_any_active;
}

void fail(struct plugshm *group, struct plugshm_failure failure) {
    if (!has_failed(group)) {
        group->failure = failure;
        give_up(group);
        const struct collective *first = list_first(&group->collectives);
        if (peers_may_write(group, first)) take_back(group, first);
    }
    bell_ring(group->bell, QUIETLY);
}

/* A rank gives up before its program gets its tensors back. So if none has, all that was read until now is good: the
 * reads of a lent input come before the store with which this rank arrived at the last meeting. */
static bool all_take_part(struct plugshm *group) {
    for (int rank = 0; rank < group->size; rank++) {
        int64_t ticket = gave_up_at(group, rank);
        if (ticket && ticket <= group->finished + 1) fail_for(group, PLUGSHM_PEER_GONE, rank);
    }
    return !has_failed(group);
}

/* This follows from the call alone, so ranks that agree decide alike. */
static bool can_share_a_round(const struct plugshm *group, const struct collective *collective) {
    return collective->takes_one_round && !can_run_in_place(group, collective);
}

static bool reads_an_earlier_result(const struct plugshm *group, const struct collective *later) {
    uintptr_t start = (uintptr_t)later->input, stop = start + later->input_bytes;
    for (const struct collective *each = list_first(&group->collectives); each != later; each = after(group, each))
        if ((uintptr_t)each->output < stop && start < (uintptr_t)each->output + each->output_bytes) return true;
    return false;
}

static bool can_join(const struct plugshm *group, const struct collective *next) {
    return next && group->fused < MOST_FUSED && can_share_a_round(group, next) &&
           group->fused_bytes + next->footprint <= group->table.slot_bytes && !reads_an_earlier_result(group, next);
}

static size_t put_up(struct plugshm *group, struct collective *first) {
    group->round++;
    group->fused_bytes = 0;
    struct slot *mine = slot(group, group->rank);
    struct collective *each = first;
    do {
        mine->calls[group->fused++] = each->call;
        each->at = group->fused_bytes;
        if (each->stage == STAGING) {
            collective_write(group, each);
            group->fused_bytes += each->footprint;
        }
    } while (can_share_a_round(group, first) && can_join(group, each = after(group, each)));
    atomic_store_explicit(&mine->fused, group->fused, memory_order_relaxed);
    atomic_store_explicit(&mine->lent, first->stage == LENDING ? first->lent : PLUGSHM_NOT_LENT, memory_order_relaxed);

    /* The store and the loads are sequentially consistent, so at least one rank sees that all have arrived. */
    atomic_store(&mine->round, group->round);
    if (all_have_arrived(group))
        for (int rank = 0; rank < group->size; rank++)
            if (rank != group->rank) bell_ring(bell_of(&group->table, rank), ROUNDS);
    return SOME_WORK + group->fused_bytes;
}

static bool calls_agree(struct plugshm *group, size_t index, const struct plugshm_call *mine) {
    bool agree = true;
    for (int rank = 0; rank < group->size; rank++)
        agree &= !memcmp(&slot(group, rank)->calls[index], mine, sizeof *mine);
    if (agree) return true;
    for (int rank = 0; rank < group->size; rank++) group->signatures[rank] = slot(group, rank)->calls[index].signature;
    fail_for(group, PLUGSHM_CALLS_DIFFER, NOBODY);
    return false;
}

/* Returns whether the collective has ended. */
static bool take(struct plugshm *group, struct collective *collective) {
    if (collective->stage == RETURNING) {
        finish_in_place(group, collective);
        return true;
    }
    if (!collective->done && can_run_in_place(group, collective)) {
        if (!all_take_part(group)) return false;
        int lenders = count_lenders(group);
        if (lenders == group->size) borrow_inputs(group, collective);
        if (lenders) { /* A lender has put up no data, so if only some are, all begin again. */
            collective->stage = lenders == group->size ? IN_PLACE : STAGING;
            return false;
        }
    }
    return collective_read(group, collective);
}

static size_t take_down(struct plugshm *group) {
    size_t common = group->fused;
    for (int rank = 0; rank < group->size; rank++) {
        common = least(common, atomic_load_explicit(&slot(group, rank)->fused, memory_order_relaxed));
        if (!common) fail_for(group, PLUGSHM_CORRUPT, rank);
    }
    for (size_t index = 0; index < common; index++) {
        struct collective *collective = list_first(&group->collectives);
        if (!calls_agree(group, index, &collective->call) || !take(group, collective) || !all_take_part(group)) break;
        finish(group, collective);
    }
    group->fused = 0;
    return SOME_WORK + group->fused_bytes;
}

size_t rounds_advance(struct plugshm *group) {
    struct collective *first = list_first(&group->collectives);
    if (!first) return 0;
    if (group->size == 1) {
        size_t bytes = first->output_bytes;
        if (bytes && first->output != first->input) memcpy(first->output, first->input, bytes);
        finish(group, first);
        return SOME_WORK + bytes;
    }
    if (first->stage == IN_PLACE) return all_take_part(group) ? work_in_place(group, first) : 0;
    if (!group->fused) return put_up(group, first);
    return all_have_arrived(group) ? take_down(group) : 0;
}

bool rounds_are_urgent(const struct plugshm *group) {
    const struct collective *first = list_first(&group->collectives);
    /* Of several that were put up together, a peer may need some again. */
    return first && (after(group, first) || !group->fused || !can_share_a_round(group, first) ||
                     group->fused_bytes > LEISURELY_BYTES);
}
