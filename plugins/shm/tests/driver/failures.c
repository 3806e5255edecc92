#include <string.h>
#include <unistd.h>

#include "channel.h"
#include "driver.h"
#include "progress.h"

static const struct plugshm_request barrier = {{.kind = PLUGSHM_BARRIER}, NULL, NULL, PLUGSHM_NOT_LENT};

/* In short waits, as Python does, since a wait looks at the sockets when it ends. */
static int keep_waiting(struct rank *self, int (*wait)(struct plugshm *, int64_t, int), int64_t ticket) {
    int result = ticket > 0 ? PLUGSHM_PENDING : (int)ticket;
    while (result == PLUGSHM_PENDING) result = wait(self->group, ticket, 1000);
    return result;
}

static void *abort_soon(void *group) {
    usleep(2000);
    plugshm_abort(group);
    return NULL;
}

/* The buffer is freed as soon as the wait has failed, in the middle of an endless stream. */
static void abort_ends_a_wait(struct rank *self) {
    enum { BYTES = 1 << 20 };
    pthread_t thread;
    pthread_create(&thread, NULL, abort_soon, self->group);
    for (int result = 0; result != PLUGSHM_FAILED;) {
        void *data = calloc(BYTES, 1);
        struct plugshm_request request = {{.count = BYTES, .dtype = PLUGSHM_UINT8}, data, data, PLUGSHM_NOT_LENT};
        result = await_collective(self, plugshm_collective(self->group, &request, PLUGSHM_START));
        free(data);
    }
    int cause = failure_of(self).cause; /* The peer's abort may come first. */
    CHECK(cause == PLUGSHM_ABORTED || (cause == PLUGSHM_PEER_GONE && failure_of(self).peer == !self->rank));
    pthread_join(thread, NULL);
}

/* What rank 1 finished before it died still counts. Each of the others then misses it in another way. */
static void dead_peer_is_named(struct rank *self) {
    char byte = (char)self->rank;
    int64_t ticket = plugshm_collective(self->group, &barrier, PLUGSHM_START);
    if (self->rank == 1) {
        CHECK(await_collective(self, ticket) == PLUGSHM_DONE);
        CHECK(plugshm_send(self->group, &byte, 1, 0, 0, &signature, PLUGSHM_START) == PLUGSHM_DONE);
        plugshm_abort(self->group);
        hang_up(self);
    }
    meet(self);
    if (self->rank != 1) {
        CHECK(keep_waiting(self, plugshm_wait_collective, ticket) == PLUGSHM_DONE);
        if (self->rank == 0)
            CHECK(await_message(self, plugshm_recv(self->group, &byte, 1, 1, 0, &signature, PLUGSHM_START)) >= 0 &&
                  byte == 1);
        ticket = self->rank == 0
                     ? plugshm_collective(self->group, &barrier, PLUGSHM_START)
                     : plugshm_recv(self->group, &byte, 1, self->rank == 2 ? 1 : -1, 0, &signature, PLUGSHM_START);
        CHECK(keep_waiting(self, self->rank ? plugshm_wait_message : plugshm_wait_collective, ticket) ==
              PLUGSHM_FAILED);
        CHECK(failure_of(self).cause == PLUGSHM_PEER_GONE && failure_of(self).peer == 1);
    }
    meet(self);
}

static void any_rank_means_one_that_is_left(void) {
    struct world *world = world_create(3);
    struct rank ranks[] = {world_join(world, 0, false), world_join(world, 1, false), world_join(world, 2, false)};
    char byte;
    int64_t ticket = plugshm_recv(ranks[0].group, &byte, 1, PLUGSHM_ANY_RANK, 0, &signature, PLUGSHM_START);
    for (int leaver = 1; leaver < 3; leaver++) {
        for (int look = 0; look < 2; look++) CHECK(plugshm_wait_message(ranks[0].group, ticket, 0) == PLUGSHM_PENDING);
        plugshm_close(ranks[leaver].group);
        hang_up(&ranks[leaver]);
    }
    CHECK(keep_waiting(&ranks[0], plugshm_wait_message, ticket) == PLUGSHM_FAILED);
    plugshm_close(ranks[0].group);
    world_destroy(world);
}

enum { MARGIN = 100 };

/* Rank 0 gives up when it has done all that it can. Rank 1 has made `steps` short advances by then. */
static bool late_rank_fails(int kind, size_t count, int steps) {
    struct world *world = world_create(2);
    struct rank ranks[] = {world_join(world, 0, false), world_join(world, 1, false)};
    int64_t tickets[2];
    world->maps_apart = true;
    for (int rank = 0; rank < 2; rank++) {
        char *data = (char *)memset(world->arenas[rank], 1, count + 2 * MARGIN) + MARGIN;
        struct plugshm_request request = {
            {.count = count, .kind = (uint8_t)kind, .dtype = PLUGSHM_UINT8}, data, data, MARGIN};
        group_lock(ranks[rank].group);
        ranks[rank].group->attendants++; /* So that its own thread does nothing. */
        group_unlock(ranks[rank].group);
        tickets[rank] = plugshm_collective(ranks[rank].group, &request, PLUGSHM_HOLD);
    }
    for (int step = 0; step <= steps; step++) {
        if (step) plugshm_flush(ranks[1].group);
        for (int turn = 0; turn < 20; turn++) plugshm_flush(ranks[0].group);
    }
    plugshm_abort(ranks[0].group);
    bool gave_up = await_collective(&ranks[0], tickets[0]) == PLUGSHM_FAILED;
    char *data = world->arenas[0] + MARGIN;
    CHECK(data[-1] == 1 && data[count] == 1 && (steps || !count || data[count / 2] == 1));
    memset(data, 7, count);
    /* As a peer would that was paused in the middle of its share. */
    if (gave_up && steps && ranks[1].group->peers[0].window.base && kind == PLUGSHM_ALL_REDUCE)
        ranks[1].group->peers[0].window.base[MARGIN + count * 3 / 4] = 9;
    hang_up(&ranks[0]);
    CHECK(keep_waiting(&ranks[1], plugshm_wait_collective, tickets[1]) == (gave_up ? PLUGSHM_FAILED : PLUGSHM_DONE));
    for (size_t index = 0; index < count; index++) CHECK(data[index] == 7);
    CHECK(plugshm_send(ranks[1].group, "", 1, 0, 0, &signature, PLUGSHM_START) == PLUGSHM_FAILED);
    for (int rank = 0; rank < 2; rank++) plugshm_close(ranks[rank].group);
    world_destroy(world);
    return gave_up;
}

static void pause_at_every_step(int kind, size_t count) {
    int steps = 0;
    while (late_rank_fails(kind, count, steps)) steps++;
    CHECK(steps);
}

static void disagreement_inside_a_round(struct rank *self) {
    int32_t values[3] = {1, 1, 1};
    int64_t ticket = 0;
    for (int index = 0; index < 3; index++) {
        struct plugshm_call call = {
            .count = 1, .dtype = PLUGSHM_INT32, .op = index == 1 && self->rank ? PLUGSHM_BOR : 0};
        struct plugshm_request request = {call, &values[index], &values[index], PLUGSHM_NOT_LENT};
        ticket = plugshm_collective(self->group, &request, PLUGSHM_HOLD);
    }
    CHECK(await_collective(self, ticket) == PLUGSHM_FAILED && failure_of(self).cause == PLUGSHM_CALLS_DIFFER);
    CHECK(values[0] == self->size && values[1] == 1 && values[2] == 1);
}

/* In the rest, rank 1 does not exist, and its part of the table holds nonsense. */

enum { LONG = 200000 };

static void expect_corrupt(struct rank *self, int result) {
    CHECK(result == PLUGSHM_FAILED && failure_of(self).cause == PLUGSHM_CORRUPT && failure_of(self).peer == 1);
    plugshm_close(self->group);
    world_destroy(self->world);
}

static void bad_slot(uint64_t fused, int64_t lent) {
    struct world *world = world_create(2);
    struct table table = table_layout(2, world->table);
    struct plugshm_request request = {{.count = LONG, .dtype = PLUGSHM_INT32}, world->arenas[0], world->arenas[0], 0};
    struct slot *slot = slot_of(&table, 1, 1);
    slot->calls[0] = request.call;
    slot->fused = fused;
    slot->lent = lent;
    slot->round = 1;
    struct rank self = world_join(world, 0, false);
    expect_corrupt(&self, await_collective(&self, plugshm_collective(self.group, &request, PLUGSHM_START)));
}

enum { WHOLE = 1, OFFER, ACCEPTANCE, PIECE };

/* The record follows a good offer. */
static void bad_channel(struct record record, uint64_t written, uint64_t read) {
    struct world *world = world_create(2);
    struct table table = table_layout(2, world->table);
    memcpy(channel_of(&table, 1, 0)->bytes, (struct record[]){{OFFER, 0, LONG, 0, signature}, record},
           2 * sizeof record);
    channel_of(&table, 1, 0)->written = written;
    channel_of(&table, 0, 1)->read = read;
    struct rank self = world_join(world, 0, false);
    void *data = malloc(LONG);
    expect_corrupt(&self, await_message(&self, plugshm_recv(self.group, data, LONG, 1, 0, &signature, PLUGSHM_START)));
    free(data);
}

static void nonsense_is_refused(void) {
    bad_slot(0, 0);
    const int64_t offsets[] = {-8, 2, ARENA_BYTES - 4 * LONG + 4, INT64_MAX - 3};
    for (size_t index = 0; index < sizeof offsets / sizeof *offsets; index++) bad_slot(UINT64_MAX, offsets[index]);

    size_t one = sizeof(struct record), tray = table_layout(2, NULL).tray_bytes;
    const struct record records[] = {
        {0, 0, 0, 0, signature},          {WHOLE, 1, 1, 0, signature},        {WHOLE, 1, UINT64_MAX, 0, signature},
        {ACCEPTANCE, 0, 0, 0, signature}, {PIECE, 0, tray, TRAYS, signature}, {PIECE, 0, LONG, 0, signature},
    };
    for (size_t index = 0; index < sizeof records / sizeof *records; index++) bad_channel(records[index], 2 * one, 0);
    bad_channel(records[0], one + 1, 0);
    bad_channel(records[0], UINT64_MAX, 0);
    bad_channel(records[0], one, 1);
}

void test_failures(void) {
    run_ranks(2, false, abort_ends_a_wait);
    run_ranks(4, false, dead_peer_is_named);
    any_rank_means_one_that_is_left();
    pause_at_every_step(PLUGSHM_BARRIER, 0);
    pause_at_every_step(PLUGSHM_ALL_REDUCE, 100);
    pause_at_every_step(PLUGSHM_ALL_REDUCE, 600000);
    pause_at_every_step(PLUGSHM_BROADCAST, 300000);
    run_ranks(3, false, disagreement_inside_a_round);
    nonsense_is_refused();
}
