/* Tests of the core without Python. Ranks are threads with one mapping, so that ThreadSanitizer sees all of them. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "plugshm.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), abort()))

enum { MOST_RANKS = 5, ARENA_BYTES = 8 << 20 };

static const struct plugshm_signature signature = {{0}};

struct world {
    int size;
    bool maps_apart; /* Whether ranks see an arena at addresses of their own, as processes do. */
    void *table;
    size_t table_bytes;
    struct plugshm_member members[MOST_RANKS][MOST_RANKS];
    char *arenas[MOST_RANKS];
    pthread_barrier_t barrier;
};

struct rank {
    struct world *world;
    struct plugshm *group;
    int rank, size;
};

struct world *world_create(int size);
void world_destroy(struct world *world);
struct rank world_join(struct world *world, int rank, bool spins);
void run_ranks(int size, bool spins, void (*test)(struct rank *));

/* Past the core. */
void meet(struct rank *self);
void hang_up(struct rank *self);

/* These take what the call that started the operation returned. */
int await_collective(struct rank *self, int64_t ticket);
int await_message(struct rank *self, int64_t ticket);
struct plugshm_failure failure_of(struct rank *self);

/* Below `limit`. */
size_t roll(uint64_t *dice, size_t limit);

void test_kernels(void);
void test_collectives(void);
void test_messages(void);
void test_failures(void);
