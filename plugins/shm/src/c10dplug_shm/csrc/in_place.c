#include "in_place.h"

#include <string.h>

#include "reduce.h"
#include "windows.h"

enum { PIECE_BYTES = 128 << 10 };

bool can_run_in_place(const struct plugshm *group, const struct collective *collective) {
    switch (collective->call.kind) {
    case PLUGSHM_ALL_REDUCE:
    case PLUGSHM_REDUCE_SCATTER:
    case PLUGSHM_BROADCAST:
    case PLUGSHM_ALL_GATHER:
        return group->size > 1 && collective->input_bytes > PLUGSHM_STAGED_BYTES;
    default:
        return false;
    }
}

static int64_t lent_by(const struct plugshm *group, int rank) {
    return atomic_load_explicit(&slot_of(&group->table, group->round, rank)->lent, memory_order_relaxed);
}

int count_lenders(const struct plugshm *group) {
    int count = 0;
    for (int rank = 0; rank < group->size; rank++) count += lent_by(group, rank) != PLUGSHM_NOT_LENT;
    return count;
}

void borrow_inputs(struct plugshm *group, const struct collective *collective) {
    for (int rank = 0; rank < group->size; rank++) {
        int64_t start = lent_by(group, rank);
        if (start < 0 || (size_t)start % width_of(collective->call.dtype)) fail_for(group, PLUGSHM_CORRUPT, rank);
        group->peers[rank].lent = (size_t)start;
    }
}

/* Returns NULL if that failed the group. */
static const char *input_of(struct plugshm *group, const struct collective *self, int rank, struct span span) {
    if (rank == group->rank) return self->input + span.start;
    return window_on(group, rank, group->peers[rank].lent + span.start, span.bytes);
}

static void reduce_inputs(struct plugshm *group, const struct collective *self, char *result, struct span span) {
    if (!span.bytes) return;
    for (int rank = 0; rank < group->size; rank++)
        if (!(group->operands[rank] = input_of(group, self, rank, span))) return;
    reduce(self->call.dtype, self->call.op, result, group->operands, group->size, span.bytes);
}

static void copy_input(struct plugshm *group, const struct collective *self, char *target, int rank, struct span span) {
    const char *source = span.bytes ? input_of(group, self, rank, span) : NULL;
    if (source && source != target) memcpy(target, source, span.bytes);
}

/* The last shares may be shorter than the first, and their last pieces empty. */
static struct span piece_of(const struct plugshm *group, const struct collective *self, int rank, size_t number) {
    struct span share = share_of(group, (struct span){0, self->bytes}, rank);
    size_t start = least(number * PIECE_BYTES, share.bytes);
    return (struct span){share.start + start, least(PIECE_BYTES, share.bytes - start)};
}

bool awaits_piece_of(const struct plugshm *group, const struct collective *self, int rank) {
    return self->call.kind == PLUGSHM_ALL_REDUCE &&
           atomic_load(&slot_of(&group->table, group->round, rank)->reduced) <= self->gathered;
}

static bool can_gather(const struct plugshm *group, const struct collective *self) {
    for (int rank = 0; rank < group->size; rank++)
        if (awaits_piece_of(group, self, rank)) return false;
    return true;
}

/* Only a share's own rank reads it in the others' tensors. So once a piece is ready, they may overwrite theirs. */
static size_t all_reduce(struct plugshm *group, struct collective *self) {
    if (can_gather(group, self)) {
        for (int rank = 0; rank < group->size; rank++) {
            struct span piece = piece_of(group, self, rank, self->gathered);
            copy_input(group, self, self->output + piece.start, rank, piece);
        }
        if (!piece_of(group, self, 0, ++self->gathered).bytes) self->stage = RETURNING;
        return PIECE_BYTES;
    }
    if (!piece_of(group, self, 0, self->reduced).bytes) return 0;
    struct span piece = piece_of(group, self, group->rank, self->reduced);
    reduce_inputs(group, self, self->output + piece.start, piece);
    if (has_failed(group)) return 0;
    atomic_store(&slot_of(&group->table, group->round, group->rank)->reduced, ++self->reduced);
    ring_peers(group);
    return PIECE_BYTES;
}

size_t work_in_place(struct plugshm *group, struct collective *self) {
    if (self->call.kind == PLUGSHM_ALL_REDUCE) return all_reduce(group, self);
    struct span piece = {self->done, least(PIECE_BYTES, self->bytes - self->done)};
    char *target = self->output + piece.start;
    switch (self->call.kind) {
    case PLUGSHM_REDUCE_SCATTER:
        reduce_inputs(group, self, target, (struct span){(size_t)group->rank * self->bytes + piece.start, piece.bytes});
        break;
    case PLUGSHM_BROADCAST:
        copy_input(group, self, target, (int)self->call.root, piece);
        break;
    case PLUGSHM_ALL_GATHER:
        for (int rank = 0; rank < group->size; rank++)
            copy_input(group, self, target + (size_t)rank * self->bytes, rank, piece);
        break;
    }
    if ((self->done += piece.bytes) == self->bytes) self->stage = RETURNING;
    return SOME_WORK + piece.bytes;
}
