/* Random programs. The ranks agree on the calls, and each chooses by itself how to start them and where its data lies.
 */
#include "driver.h"

enum { BURSTS = 12, LONGEST_BURST = 9 };

struct step {
    struct plugshm_request *request;
    size_t count, output_count;
    int64_t *input, *output, ticket;
};

static int64_t element(int rank, size_t index) { return (int64_t)(index * 7 + (size_t)rank * 1000003); }

/* Of an all-to-all. Some are empty. */
static size_t split(size_t count, int sender, int receiver) {
    return count * (size_t)((sender + 2 * receiver) % 3) / 2;
}

static int64_t sum(int size, size_t index) {
    int64_t total = 0;
    for (int rank = 0; rank < size; rank++) total += element(rank, index);
    return total;
}

static int64_t exchanged(const struct rank *self, size_t count, size_t index) {
    int sender = 0;
    while (index >= split(count, sender, self->rank)) index -= split(count, sender++, self->rank);
    for (int receiver = 0; receiver < self->rank; receiver++) index += split(count, sender, receiver);
    return element(sender, index);
}

static int64_t expected(const struct rank *self, const struct step *step, size_t index) {
    int root = (int)step->request->call.root;
    size_t own = (size_t)self->rank * step->count + index;
    switch (step->request->call.kind) {
    case PLUGSHM_ALL_REDUCE:
        return sum(self->size, index);
    case PLUGSHM_REDUCE:
        return root == self->rank ? sum(self->size, index) : element(self->rank, index);
    case PLUGSHM_REDUCE_SCATTER:
        return sum(self->size, own);
    case PLUGSHM_BROADCAST:
        return element(root, index);
    case PLUGSHM_SCATTER:
        return element(root, own);
    case PLUGSHM_ALL_TO_ALL:
        return exchanged(self, step->count, index);
    default:
        return element((int)(index / step->count), index % step->count);
    }
}

static struct step prepare(const struct rank *self, int kind, size_t count, int root, bool lends) {
    size_t size = (size_t)self->size, inputs = count, outputs = count;
    struct plugshm_request *request = calloc(1, sizeof *request + 2 * size * sizeof(uint64_t));
    request->call =
        (struct plugshm_call){count, (uint32_t)root, (uint8_t)kind, PLUGSHM_INT64, PLUGSHM_SUM, 0, signature};
    if (kind == PLUGSHM_REDUCE_SCATTER || kind == PLUGSHM_SCATTER) inputs *= size;
    if (kind == PLUGSHM_ALL_GATHER || kind == PLUGSHM_GATHER) outputs *= size;
    if (kind == PLUGSHM_SCATTER && root != self->rank) inputs = 0;
    if (kind == PLUGSHM_GATHER && root != self->rank) outputs = 0;
    if (kind == PLUGSHM_BARRIER || kind == PLUGSHM_ALL_TO_ALL) request->call.count = inputs = outputs = 0;
    for (int peer = 0; peer < self->size && kind == PLUGSHM_ALL_TO_ALL; peer++) {
        inputs += split(count, self->rank, peer);
        outputs += split(count, peer, self->rank);
        request->lengths[peer] = 8 * split(count, self->rank, peer);
        request->lengths[self->size + peer] = 8 * split(count, peer, self->rank);
    }
    struct step step = {.request = request, .count = count, .output_count = outputs};
    request->lent = lends && inputs ? 8 * self->rank : PLUGSHM_NOT_LENT;
    if (inputs) step.input = lends ? (void *)(self->world->arenas[self->rank] + request->lent) : malloc(8 * inputs);
    for (size_t index = 0; index < inputs; index++) step.input[index] = element(self->rank, index);
    bool has_one_tensor = kind == PLUGSHM_ALL_REDUCE || kind == PLUGSHM_REDUCE || kind == PLUGSHM_BROADCAST;
    if (outputs) step.output = has_one_tensor ? step.input : malloc(8 * outputs);
    request->input = step.input;
    request->output = step.output;
    return step;
}

static void conclude(struct rank *self, struct step *step) {
    CHECK(await_collective(self, step->ticket) == PLUGSHM_DONE);
    for (size_t index = 0; index < step->output_count; index++)
        CHECK(step->output[index] == expected(self, step, index));
    if (step->output != step->input) free(step->output);
    if (step->request->lent == PLUGSHM_NOT_LENT) free(step->input);
    free(step->request);
}

static void random_bursts(struct rank *self) {
    uint64_t common = (uint64_t)self->size, own = 100 + (uint64_t)self->rank;
    for (int burst = 0; burst < BURSTS; burst++) {
        struct step steps[LONGEST_BURST];
        size_t length = 1 + roll(&common, LONGEST_BURST);
        for (size_t index = 0; index < length; index++) {
            int kind = (int)roll(&common, PLUGSHM_KINDS), root = (int)roll(&common, (size_t)self->size);
            steps[index] = prepare(self, kind, 1 + roll(&common, roll(&common, 4) ? 40 : 9000), root, false);
        }
        for (size_t index = 0; index < length; index++)
            steps[index].ticket = plugshm_collective(self->group, steps[index].request, (int)roll(&own, 3));
        plugshm_flush(self->group);
        while (length--) conclude(self, &steps[length]);
    }
}

/* In several pieces, with no rank, some ranks and all ranks lending. Only rank 0 waits before it is over. */
static void long_and_unattended(struct rank *self) {
    for (int kind = 0; kind < PLUGSHM_BARRIER; kind++) {
        bool can_lend = kind != PLUGSHM_REDUCE && kind <= PLUGSHM_ALL_GATHER;
        for (int lenders = 0; lenders < (can_lend ? 3 : 1); lenders++) {
            bool lends = lenders == 2 || (lenders == 1 && self->rank % 2);
            struct step step = prepare(self, kind, lenders ? 20001 : 70001, self->size - 1, lends);
            step.ticket = plugshm_collective(self->group, step.request, PLUGSHM_START);
            if (!self->rank) CHECK(await_collective(self, step.ticket) == PLUGSHM_DONE);
            meet(self);
            conclude(self, &step);
        }
    }
}

/* More than one round holds, and each needs the result of the one that is `period` before it. */
static void repeated_tensors(struct rank *self) {
    enum { MEMBERS = 280, PERIODS = 2 };
    for (int period = 140; period >= 35; period /= 4) {
        uint64_t values[MEMBERS / PERIODS], factor = 1;
        int64_t ticket = 0;
        for (int index = 0; index < period; index++) values[index] = (uint64_t)index;
        for (int index = 0; index < MEMBERS; index++) {
            uint64_t *value = &values[index % period];
            struct plugshm_request request = {{.count = 1, .dtype = PLUGSHM_INT64}, value, value, PLUGSHM_NOT_LENT};
            ticket = plugshm_collective(self->group, &request, PLUGSHM_HOLD);
            if (index % period == 0) factor *= (uint64_t)self->size;
        }
        plugshm_flush(self->group);
        CHECK(await_collective(self, ticket) == PLUGSHM_DONE);
        for (int index = 0; index < period; index++) CHECK(values[index] == (uint64_t)index * factor);
    }
}

void test_collectives(void) {
    for (int size = 1; size <= MOST_RANKS; size++) run_ranks(size, size == 2, random_bursts);
    for (int size = 1; size <= 3; size++) run_ranks(size, size == 2, long_and_unattended);
    run_ranks(3, false, repeated_tensors);
}
