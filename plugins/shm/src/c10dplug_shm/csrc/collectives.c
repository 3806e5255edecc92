#include "collectives.h"

#include <errno.h>
#include <string.h>

#include "reduce.h"

/* Once an all-reduce would read this much from its peers, each rank reduces only a share, for one more meeting. */
enum { SHARED_FROM_BYTES = 64 << 10 };

static bool is_reduction(int kind) {
    return kind == PLUGSHM_ALL_REDUCE || kind == PLUGSHM_REDUCE || kind == PLUGSHM_REDUCE_SCATTER;
}

static bool is_valid(const struct plugshm *group, struct plugshm_call call) {
    return call.kind < PLUGSHM_KINDS && call.dtype < PLUGSHM_DTYPES && call.root < (uint32_t)group->size &&
           (!is_reduction(call.kind) || can_reduce(call.dtype, call.op));
}

static size_t sum(const uint64_t *lengths, int count) {
    size_t total = 0;
    for (int index = 0; index < count; index++) total += lengths[index];
    return total;
}

static void plan(const struct plugshm *group, struct collective *self) {
    const struct table *table = &group->table;
    int kind = self->call.kind;
    size_t size = table->size, bytes = self->call.count * width_of(self->call.dtype);
    bool scatters = kind == PLUGSHM_REDUCE_SCATTER || kind == PLUGSHM_SCATTER;
    bool gathers = kind == PLUGSHM_ALL_GATHER || kind == PLUGSHM_GATHER;

    self->bytes = bytes;
    self->input_bytes = self->input ? bytes * (scatters ? size : 1) : 0;
    self->output_bytes = self->output ? bytes * (gathers ? size : 1) : 0;
    self->piece_bytes = least(round_up(bytes, LINE), scatters ? table->cell_bytes : table->slot_bytes);
    self->footprint = self->piece_bytes * (scatters ? size : 1);
    self->in_shares = kind == PLUGSHM_ALL_REDUCE && bytes * (size - 1) > SHARED_FROM_BYTES;
    self->takes_one_round = bytes <= self->piece_bytes && !self->in_shares;
    if (kind == PLUGSHM_ALL_TO_ALL) {
        self->input_bytes = sum(self->lengths, group->size);
        self->output_bytes = sum(self->lengths + size, group->size);
        self->piece_bytes = table->cell_bytes;
        self->footprint = least(self->input_bytes, table->slot_bytes);
        self->takes_one_round = false;
    }
}

struct collective *collective_create(struct plugshm *group, const struct plugshm_request *request) {
    size_t lengths_bytes = request->call.kind == PLUGSHM_ALL_TO_ALL ? 2 * group->table.size * sizeof(uint64_t) : 0;
    struct collective *self = malloc(sizeof *self + lengths_bytes);
    if (!self || !is_valid(group, request->call)) {
        fail_with_error(group, self ? EINVAL : ENOMEM);
        free(self);
        return NULL;
    }
    *self = (struct collective){
        .call = request->call, .output = request->output, .input = request->input, .lent = request->lent};
    memcpy(self->lengths, request->lengths, lengths_bytes);
    plan(group, self);
    if (group->size == 1 && self->input_bytes != self->output_bytes) { /* It meets nobody who would check. */
        fail(group, (struct plugshm_failure){
                        .cause = PLUGSHM_SPLITS_DIFFER, .sent = self->input_bytes, .expected = self->output_bytes});
        free(self);
        return NULL;
    }
    return self;
}

static char *data_of(const struct plugshm *group, const struct collective *self, int rank) {
    return (char *)slot_of(&group->table, group->round, rank) + group->table.slot_head_bytes + self->at;
}

/* The piece of a block that begins at `start`. */
static struct span piece_at(const struct collective *self, size_t start, size_t block_bytes) {
    return (struct span){least(start, block_bytes),
                         start < block_bytes ? least(self->piece_bytes, block_bytes - start) : 0};
}

/* Reduces what the peers have at `offset` in their data with this rank's own part, which need not be in its slot. */
static void reduce_slots(struct plugshm *group, const struct collective *self, char *result, const char *own,
                         size_t offset, size_t bytes) {
    for (int rank = 0; rank < group->size; rank++)
        group->operands[rank] = rank == group->rank ? own : data_of(group, self, rank) + offset;
    reduce(self->call.dtype, self->call.op, result, group->operands, group->size, bytes);
}

/* An all-reduce in shares. A rank's cell for a peer has that peer's share of this piece. Its own cell has the result of
 * its share of the piece before. */

static void write_shares(const struct plugshm *group, const struct collective *self) {
    for (int rank = 0; rank < group->size; rank++) {
        if (rank == group->rank && !self->done) continue;
        size_t start = rank == group->rank ? self->done - self->piece_bytes : self->done;
        struct span share = share_of(group, piece_at(self, start, self->bytes), rank);
        char *cell = data_of(group, self, group->rank) + (size_t)rank * group->table.cell_bytes;
        memcpy(cell, self->output + share.start, share.bytes);
    }
}

static bool read_shares(struct plugshm *group, struct collective *self) {
    size_t cell_bytes = group->table.cell_bytes;
    for (int rank = 0; rank < group->size && self->done; rank++) {
        if (rank == group->rank) continue;
        struct span share = share_of(group, piece_at(self, self->done - self->piece_bytes, self->bytes), rank);
        memcpy(self->output + share.start, data_of(group, self, rank) + (size_t)rank * cell_bytes, share.bytes);
    }
    if (self->done >= self->bytes) return true;
    struct span share = share_of(group, piece_at(self, self->done, self->bytes), group->rank);
    char *own = self->output + share.start;
    reduce_slots(group, self, own, own, (size_t)group->rank * cell_bytes, share.bytes);
    self->done += self->piece_bytes;
    return false;
}

/* An all-to-all. Its first round also carries every rank's lengths. */

static void write_blocks(const struct plugshm *group, const struct collective *self) {
    struct slot *mine = slot_of(&group->table, group->round, group->rank);
    for (int index = 0; index < 2 * group->size && !self->done; index++)
        atomic_store_explicit(&mine->lengths[index], self->lengths[index], memory_order_relaxed);
    size_t block = 0;
    for (int rank = 0; rank < group->size; block += self->lengths[rank++]) {
        struct span piece = piece_at(self, self->done, self->lengths[rank]);
        char *cell = data_of(group, self, group->rank) + (size_t)rank * self->piece_bytes;
        if (rank != group->rank && piece.bytes) memcpy(cell, self->input + block + piece.start, piece.bytes);
    }
}

static uint64_t length_of(const struct plugshm *group, const struct collective *self, int rank, int index) {
    if (rank == group->rank) return self->lengths[index];
    return atomic_load_explicit(&slot_of(&group->table, group->round, rank)->lengths[index], memory_order_relaxed);
}

/* Of all pairs, so that every rank decides alike. The peers' lengths set the number of rounds, but bound no copy. */
static bool lengths_agree(struct plugshm *group, struct collective *self) {
    for (int sender = 0; sender < group->size; sender++) {
        for (int receiver = 0; receiver < group->size; receiver++) {
            uint64_t sent = length_of(group, self, sender, receiver);
            uint64_t expected = length_of(group, self, receiver, group->size + sender);
            if (sent != expected) {
                fail(group, (struct plugshm_failure){PLUGSHM_SPLITS_DIFFER, sender, receiver, 0, sent, expected});
                return false;
            }
            self->bytes = most(self->bytes, sent);
        }
    }
    return true;
}

static bool read_blocks(struct plugshm *group, struct collective *self) {
    if (!self->done && !lengths_agree(group, self)) return false;
    const uint64_t *lengths = self->lengths + group->size;
    size_t block = 0, own_block = sum(self->lengths, group->rank);
    for (int rank = 0; rank < group->size; block += lengths[rank++]) {
        struct span piece = piece_at(self, self->done, lengths[rank]);
        if (!piece.bytes) continue;
        const char *cell = data_of(group, self, rank) + (size_t)group->rank * self->piece_bytes;
        const char *source = rank == group->rank ? self->input + own_block + piece.start : cell;
        memcpy(self->output + block + piece.start, source, piece.bytes);
    }
    return (self->done += self->piece_bytes) >= self->bytes;
}

void collective_write(struct plugshm *group, const struct collective *self) {
    struct span piece = piece_at(self, self->done, self->bytes);
    char *mine = data_of(group, self, group->rank);
    bool is_root = self->call.root == (uint32_t)group->rank;
    switch (self->call.kind) {
    case PLUGSHM_ALL_REDUCE:
    case PLUGSHM_ALL_GATHER:
        if (self->in_shares)
            write_shares(group, self);
        else
            memcpy(mine, self->input + piece.start, piece.bytes);
        break;
    case PLUGSHM_REDUCE:
    case PLUGSHM_GATHER:
        if (!is_root) memcpy(mine, self->input + piece.start, piece.bytes);
        break;
    case PLUGSHM_BROADCAST:
        if (is_root) memcpy(mine, self->input + piece.start, piece.bytes);
        break;
    case PLUGSHM_REDUCE_SCATTER:
    case PLUGSHM_SCATTER:
        for (size_t rank = 0; rank < group->table.size && self->input; rank++)
            if (rank != (size_t)group->rank)
                memcpy(mine + rank * self->piece_bytes, self->input + rank * self->bytes + piece.start, piece.bytes);
        break;
    case PLUGSHM_ALL_TO_ALL:
        write_blocks(group, self);
        break;
    }
}

static void gather(const struct plugshm *group, const struct collective *self, struct span piece) {
    for (int rank = 0; rank < group->size; rank++) {
        char *target = self->output + (size_t)rank * self->bytes + piece.start;
        const char *source = rank == group->rank ? self->input + piece.start : data_of(group, self, rank);
        if (target != source) memcpy(target, source, piece.bytes);
    }
}

bool collective_read(struct plugshm *group, struct collective *self) {
    if (self->in_shares) return read_shares(group, self);
    if (self->call.kind == PLUGSHM_ALL_TO_ALL) return read_blocks(group, self);
    struct span piece = piece_at(self, self->done, self->bytes);
    int root = (int)self->call.root;
    size_t cell = (size_t)group->rank * self->piece_bytes, own = (size_t)group->rank * self->bytes + piece.start;
    switch (self->call.kind) {
    case PLUGSHM_ALL_REDUCE:
    case PLUGSHM_REDUCE:
        if (self->call.kind == PLUGSHM_ALL_REDUCE || root == group->rank)
            reduce_slots(group, self, self->output + piece.start, self->input + piece.start, 0, piece.bytes);
        break;
    case PLUGSHM_REDUCE_SCATTER:
        reduce_slots(group, self, self->output + piece.start, self->input + own, cell, piece.bytes);
        break;
    case PLUGSHM_BROADCAST:
        if (root != group->rank) memcpy(self->output + piece.start, data_of(group, self, root), piece.bytes);
        break;
    case PLUGSHM_ALL_GATHER:
    case PLUGSHM_GATHER:
        if (self->output) gather(group, self, piece);
        break;
    case PLUGSHM_SCATTER:
        memcpy(self->output + piece.start, root == group->rank ? self->input + own : data_of(group, self, root) + cell,
               piece.bytes);
        break;
    }
    return (self->done += self->piece_bytes) >= self->bytes;
}
