#include "driver.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static struct world *current;

/* The linker sends the core's calls here, so that all ranks see an arena at one address. */
void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int descriptor, off_t offset);
int __wrap_munmap(void *address, size_t bytes);
void *__real_mmap(void *address, size_t bytes, int protection, int flags, int descriptor, off_t offset);
int __real_munmap(void *address, size_t bytes);

void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int descriptor, off_t offset) {
    for (int rank = 0; rank < current->size && !current->maps_apart; rank++)
        if (current->members[rank][rank].arena == descriptor) return current->arenas[rank] + offset;
    return __real_mmap(address, bytes, protection, flags, descriptor, offset);
}

int __wrap_munmap(void *address, size_t bytes) { return current->maps_apart ? __real_munmap(address, bytes) : 0; }

struct world *world_create(int size) {
    struct world *world = current = calloc(1, sizeof *world);
    world->size = size;
    world->table_bytes = plugshm_table_bytes(size);
    world->table = memset(aligned_alloc(128, world->table_bytes), 0, world->table_bytes);
    pthread_barrier_init(&world->barrier, NULL, (unsigned)size);
    for (int rank = 0; rank < size; rank++) {
        int arena = memfd_create("arena", 0);
        CHECK(!ftruncate(arena, ARENA_BYTES));
        world->arenas[rank] = __real_mmap(NULL, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, arena, 0);
        for (int peer = 0; peer < size; peer++) world->members[peer][rank].arena = arena;
        for (int peer = 0, ends[2]; peer < rank; peer++) {
            CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
            world->members[rank][peer].socket = ends[0];
            world->members[peer][rank].socket = ends[1];
        }
    }
    return world;
}

void world_destroy(struct world *world) {
    for (int rank = 0; rank < world->size; rank++) {
        for (int peer = 0; peer < world->size; peer++)
            close(peer == rank ? world->members[rank][rank].arena : world->members[rank][peer].socket);
        __real_munmap(world->arenas[rank], ARENA_BYTES);
    }
    pthread_barrier_destroy(&world->barrier);
    free(world->table);
    free(world);
}

struct rank world_join(struct world *world, int rank, bool spins) {
    struct rank self = {.world = world, .rank = rank, .size = world->size};
    CHECK(!plugshm_open(&self.group, rank, world->size, world->table, world->table_bytes, world->members[rank], spins));
    return self;
}

struct job {
    struct rank rank;
    void (*test)(struct rank *);
    pthread_t thread;
};

static void *run_job(void *argument) {
    struct job *job = argument;
    job->test(&job->rank);
    plugshm_close(job->rank.group);
    hang_up(&job->rank);
    return NULL;
}

void run_ranks(int size, bool spins, void (*test)(struct rank *)) {
    struct world *world = world_create(size);
    struct job jobs[MOST_RANKS];
    for (int rank = 0; rank < size; rank++) {
        jobs[rank] = (struct job){.rank = world_join(world, rank, spins), .test = test};
        CHECK(!pthread_create(&jobs[rank].thread, NULL, run_job, &jobs[rank]));
    }
    for (int rank = 0; rank < size; rank++) pthread_join(jobs[rank].thread, NULL);
    world_destroy(world);
}

void meet(struct rank *self) { pthread_barrier_wait(&self->world->barrier); }

void hang_up(struct rank *self) {
    for (int peer = 0; peer < self->size; peer++)
        if (peer != self->rank) shutdown(self->world->members[self->rank][peer].socket, SHUT_RDWR);
}

/* Each wait is long, so that a lost wake-up is a hang, and not made good by the next one. */
enum { PATIENCE_MICROSECONDS = 120000000 };

int await_collective(struct rank *self, int64_t ticket) {
    return ticket > 0 ? plugshm_wait_collective(self->group, ticket, PATIENCE_MICROSECONDS) : (int)ticket;
}

int await_message(struct rank *self, int64_t ticket) {
    return ticket > 0 ? plugshm_wait_message(self->group, ticket, PATIENCE_MICROSECONDS) : (int)ticket;
}

struct plugshm_failure failure_of(struct rank *self) {
    struct plugshm_failure failure;
    plugshm_explain(self->group, &failure, (struct plugshm_signature[MOST_RANKS]){{{0}}});
    return failure;
}

size_t roll(uint64_t *dice, size_t limit) {
    *dice = *dice * 6364136223846793005u + 1442695040888963407u;
    return (*dice >> 33) % limit;
}

int main(void) {
    alarm(100);
    test_kernels();
    test_collectives();
    test_messages();
    test_failures();
    puts("all passed");
}
