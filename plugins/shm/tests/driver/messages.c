#include <string.h>

#include "driver.h"

static uint8_t *filled(size_t bytes, int seed) {
    uint8_t *data = malloc(bytes);
    for (uint8_t *at = data; at < data + bytes; at++) *at = (uint8_t)((at - data) % 251 + seed);
    return data;
}

static void check_and_free(uint8_t *data, size_t bytes, int seed) {
    uint8_t *expected = filled(bytes, seed);
    CHECK(!memcmp(data, expected, bytes));
    free(expected);
    free(data);
}

/* Around a ring, with each tag used several times. The receives come tag by tag, the last first, one at a time. */
static void tags_in_another_order(struct rank *self) {
    enum { MESSAGES = 60, TAGS = 4 };
    int next = (self->rank + 1) % self->size, previous = (self->rank + self->size - 1) % self->size;
    uint64_t dice = 5;
    size_t lengths[MESSAGES];
    uint8_t *sent[MESSAGES];
    int64_t tickets[MESSAGES];
    for (int index = 0; index < MESSAGES; index++) {
        lengths[index] = 1 + roll(&dice, index % 20 == 7 ? 900000 : index % 2 ? 100 : 20000);
        sent[index] = filled(lengths[index], index + self->rank);
        tickets[index] =
            plugshm_send(self->group, sent[index], lengths[index], next, index % TAGS * 128, &signature, PLUGSHM_START);
    }
    for (int tag = TAGS; tag--;) {
        for (int index = tag; index < MESSAGES; index += TAGS) {
            uint8_t *data = malloc(lengths[index]);
            int peer = index % 3 ? previous : PLUGSHM_ANY_RANK;
            int result = await_message(
                self, plugshm_recv(self->group, data, lengths[index], peer, tag * 128, &signature, index % 3));
            CHECK(peer == PLUGSHM_ANY_RANK ? result == previous : result >= 0);
            check_and_free(data, lengths[index], index + previous);
        }
    }
    for (int index = 0; index < MESSAGES; index++) {
        CHECK(await_message(self, tickets[index]) >= 0);
        free(sent[index]);
    }
}

/* Far more than a channel holds, and then more than the trays do. One side is in no call meanwhile. */
static void one_side_is_away(struct rank *self) {
    enum { MESSAGES = 400 };
    for (int away = 0; away < 2; away++) {
        uint8_t *data[MESSAGES];
        int64_t tickets[MESSAGES];
        if (self->rank != away) meet(self);
        for (int index = 0; index < MESSAGES; index++) {
            size_t bytes = index == MESSAGES - 1 ? 1200000 : 1000;
            data[index] = self->rank ? malloc(bytes) : filled(bytes, index);
            tickets[index] = self->rank
                                 ? plugshm_recv(self->group, data[index], bytes, 0, 0, &signature, PLUGSHM_START)
                                 : plugshm_send(self->group, data[index], bytes, 1, 0, &signature, PLUGSHM_START);
            if (self->rank != away) CHECK(await_message(self, tickets[index]) >= 0);
        }
        if (self->rank == away) meet(self);
        meet(self);
        for (int index = 0; index < MESSAGES; index++) {
            if (self->rank == away) CHECK(await_message(self, tickets[index]) >= 0);
            check_and_free(data[index], index == MESSAGES - 1 ? 1200000 : 1000, index);
        }
    }
}

/* A receiver that reads everything, as it waits for another tag, keeps only so much. Later sends stay unfinished. */
static void unwanted_messages_are_bounded(struct rank *self) {
    enum { MESSAGES = 200, BYTES = 8000 };
    uint8_t *data = filled(BYTES, 0);
    if (self->rank) {
        CHECK(await_message(self, plugshm_recv(self->group, data, 1, 0, 1, &signature, PLUGSHM_START)) >= 0);
        meet(self);
        for (int index = 0; index < MESSAGES; index++)
            CHECK(await_message(self, plugshm_recv(self->group, data, BYTES, 0, 0, &signature, PLUGSHM_START)) >= 0);
    } else {
        int64_t tickets[MESSAGES];
        int ended = 0;
        for (int index = 0; index < MESSAGES; index++)
            tickets[index] = plugshm_send(self->group, data, BYTES, 1, 0, &signature, PLUGSHM_START);
        CHECK(await_message(self, plugshm_send(self->group, data, 1, 1, 1, &signature, PLUGSHM_START)) >= 0);
        while (ended < MESSAGES && (!tickets[ended] || plugshm_wait_message(self->group, tickets[ended], 0) >= 0))
            ended++;
        CHECK(ended > 0 && ended * BYTES < 300000);
        meet(self);
        while (ended < MESSAGES) CHECK(await_message(self, tickets[ended++]) >= 0);
    }
    check_and_free(data, BYTES, 0);
}

struct talker {
    struct rank *rank;
    int tag;
    pthread_t thread;
};

static void *ping_pong(void *argument) {
    const struct talker *talker = argument;
    struct rank *self = talker->rank;
    for (int turn = 0; turn < 100; turn++) {
        size_t bytes = turn % 10 < 2 ? 70000 : 8;
        bool sends = turn % 2 == self->rank;
        uint8_t *data = sends ? filled(bytes, turn + talker->tag) : malloc(bytes);
        int64_t ticket =
            sends ? plugshm_send(self->group, data, bytes, !self->rank, talker->tag, &signature, PLUGSHM_START)
                  : plugshm_recv(self->group, data, bytes, !self->rank, talker->tag, &signature, PLUGSHM_START);
        CHECK(await_message(self, ticket) >= 0);
        check_and_free(data, bytes, turn + talker->tag);
    }
    return NULL;
}

static void threads_beside_collectives(struct rank *self) {
    struct talker talkers[] = {{.rank = self, .tag = 1}, {.rank = self, .tag = 2}};
    for (int index = 0; index < 2; index++) pthread_create(&talkers[index].thread, NULL, ping_pong, &talkers[index]);
    for (int32_t turn = 0; turn < 200; turn++) {
        int32_t value = turn;
        struct plugshm_request request = {{.count = 1, .dtype = PLUGSHM_INT32}, &value, &value, PLUGSHM_NOT_LENT};
        CHECK(!await_collective(self, plugshm_collective(self->group, &request, PLUGSHM_START)) && value == 2 * turn);
    }
    for (int index = 0; index < 2; index++) pthread_join(talkers[index].thread, NULL);
}

void test_messages(void) {
    for (int size = 2; size <= MOST_RANKS; size += 3) run_ranks(size, size == 2, tags_in_another_order);
    run_ranks(2, false, one_side_is_away);
    run_ranks(2, false, unwanted_messages_are_bounded);
    run_ranks(2, false, threads_beside_collectives);
    run_ranks(2, true, threads_beside_collectives);
}
