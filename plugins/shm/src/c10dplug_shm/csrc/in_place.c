#include "in_place.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "reduce.h"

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

static bool map_arena(struct peer *peer) {
    struct stat status;
    if (fstat(peer->descriptors.arena, &status)) return false;
    void *arena = mmap(NULL, (size_t)status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, peer->descriptors.arena, 0);
    if (arena == MAP_FAILED) return false;
    peer->arena = arena;
    peer->arena_bytes = (size_t)status.st_size;
    return true;
}

void unmap_arenas(struct plugshm *group) {
    for (int rank = 0; rank < group->size; rank++)
        if (group->peers[rank].arena) munmap(group->peers[rank].arena, group->peers[rank].arena_bytes);
}

void borrow_inputs(struct plugshm *group, const struct collective *collective) {
    for (int rank = 0; rank < group->size && !has_failed(group); rank++) {
        if (rank == group->rank) continue;
        struct peer *peer = &group->peers[rank];
        uint64_t start = (uint64_t)lent_by(group, rank);
        if (!peer->arena && !map_arena(peer))
            fail_with_error(group, errno);
        else if (start > peer->arena_bytes || collective->input_bytes > peer->arena_bytes - start ||
                 start % width_of(collective->call.dtype))
            fail_for(group, PLUGSHM_CORRUPT, rank);
        else
            peer->lent = peer->arena + start;
    }
}

static const char *input_of(const struct plugshm *group, const struct collective *collective, int rank) {
    return rank == group->rank ? collective->input : group->peers[rank].lent;
}

static void reduce_inputs(struct plugshm *group, const struct collective *self, char *result, struct span span) {
    for (int rank = 0; rank < group->size; rank++) group->operands[rank] = input_of(group, self, rank) + span.start;
    reduce(self->call.dtype, self->call.op, result, group->operands, group->size, span.bytes);
}

size_t work_in_place(struct plugshm *group, struct collective *self) {
    struct span whole = {0, self->bytes};
    if (self->call.kind == PLUGSHM_ALL_REDUCE) whole = share_of(group, whole, group->rank);
    struct span piece = {whole.start + self->done, least(PIECE_BYTES, whole.bytes - self->done)};
    char *target = self->output + piece.start;
    switch (self->call.kind) {
    case PLUGSHM_ALL_REDUCE: /* Only this rank touches its share of any input, so it can write the result to all. */
        reduce_inputs(group, self, target, piece);
        for (int rank = 0; rank < group->size; rank++)
            if (rank != group->rank) memcpy(group->peers[rank].lent + piece.start, target, piece.bytes);
        break;
    case PLUGSHM_REDUCE_SCATTER:
        reduce_inputs(group, self, target, (struct span){(size_t)group->rank * self->bytes + piece.start, piece.bytes});
        break;
    case PLUGSHM_BROADCAST:
        if (self->call.root != (uint32_t)group->rank)
            memcpy(target, input_of(group, self, (int)self->call.root) + piece.start, piece.bytes);
        break;
    case PLUGSHM_ALL_GATHER:
        for (int rank = 0; rank < group->size; rank++) {
            const char *source = input_of(group, self, rank) + piece.start;
            char *block = target + (size_t)rank * self->bytes;
            if (block != source) memcpy(block, source, piece.bytes);
        }
        break;
    }
    if ((self->done += piece.bytes) == whole.bytes) self->stage = RETURNING;
    return piece.bytes;
}
