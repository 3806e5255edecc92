#include "in_place.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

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

void borrow_inputs(struct plugshm *group, struct collective *self) {
    size_t head = 0, tail = 0;
    for (int rank = 0; rank < group->size; rank++) {
        int64_t lent = lent_by(group, rank);
        if (lent < 0 || (size_t)lent % width_of(self->call.dtype)) fail_for(group, PLUGSHM_CORRUPT, rank);
        size_t start = group->peers[rank].lent = (size_t)lent;
        head = most(head, round_up(start, group->page_bytes) - start);
        tail = most(tail, (start + self->bytes) % group->page_bytes);
    }
    head = least(head, self->bytes);
    self->body = (struct span){head, self->bytes - least(self->bytes, head + tail)};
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
    const char *source = input_of(group, self, rank, span);
    if (source && source != target) memcpy(target, source, span.bytes);
}

static struct span tail_of(const struct collective *self) {
    size_t start = self->body.start + self->body.bytes;
    return (struct span){start, self->bytes - start};
}

/* Only this rank touches its share of any input, so it can write the result to all. */
static size_t all_reduce(struct plugshm *group, struct collective *self) {
    struct span share = share_of(group, self->body, group->rank);
    struct span piece = {share.start + self->done, least(PIECE_BYTES, share.bytes - self->done)};
    reduce_inputs(group, self, self->output + piece.start, piece);
    for (int rank = 0; rank < group->size && piece.bytes && !has_failed(group); rank++) {
        if (rank == group->rank) continue;
        char *theirs = window_on(group, rank, group->peers[rank].lent + piece.start, piece.bytes);
        if (theirs) memcpy(theirs, self->output + piece.start, piece.bytes);
    }
    if ((self->done += piece.bytes) == share.bytes) {
        reduce_inputs(group, self, group->edges, (struct span){0, self->body.start});
        reduce_inputs(group, self, group->edges + group->page_bytes, tail_of(self));
        self->stage = RETURNING;
    }
    return SOME_WORK + piece.bytes;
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

void finish_in_place(const struct plugshm *group, const struct collective *self) {
    if (self->call.kind != PLUGSHM_ALL_REDUCE) return;
    memcpy(self->output, group->edges, self->body.start);
    memcpy(self->output + tail_of(self).start, group->edges + group->page_bytes, tail_of(self).bytes);
}

void take_back(const struct plugshm *group, const struct collective *self) {
    if (self->call.kind != PLUGSHM_ALL_REDUCE) return;
    size_t start = round_up((uintptr_t)self->output, group->page_bytes);
    size_t stop = ((uintptr_t)self->output + self->bytes) / group->page_bytes * group->page_bytes;
    if (stop <= start) return;
    int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    madvise((void *)start, stop - start, MADV_REMOVE);
    if (mmap((void *)start, stop - start, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) {
        perror("plug-shm cannot take a tensor back from its peers");
        abort();
    }
}
