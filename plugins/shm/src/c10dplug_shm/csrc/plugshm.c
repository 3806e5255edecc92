/* The entry points, and a group's life. */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "messages.h"
#include "progress.h"
#include "rounds.h"
#include "windows.h"

enum { FINISH_MICROSECONDS = 1000, LOOK_NANOSECONDS = 50000000 };

static unsigned forks;
static pthread_once_t counting_forks = PTHREAD_ONCE_INIT;

static void count_fork(void) { forks++; }
static void count_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

/* A forked child shares the table but has no place at it, and its copy of the lock may be held for ever. */
static bool is_ours(const struct plugshm *group) { return group && group->forks == forks; }

const char *plugshm_version(void) { return PLUGSHM_VERSION; }

static void discard(struct plugshm *group) {
    pthread_mutex_destroy(&group->turnstile);
    pthread_mutex_destroy(&group->lock);
    free(group->peers);
    free(group->signatures);
    free(group->sockets);
    free(group->operands);
    free(group->edges);
    free(group);
}

int plugshm_open(struct plugshm **opened, int rank, int size, void *table, size_t table_bytes,
                 const struct plugshm_member *members, int spins) {
    if (rank < 0 || rank >= size || size > LARGEST_GROUP || table_bytes != plugshm_table_bytes(size)) return EINVAL;
    pthread_once(&counting_forks, count_forks);
    struct plugshm *group = malloc(sizeof *group);
    if (!group) return ENOMEM;
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    *group = (struct plugshm){
        .rank = rank,
        .size = size,
        .table = table_layout(size, table),
        .peers = calloc((size_t)size, sizeof *group->peers),
        .signatures = calloc((size_t)size, sizeof *group->signatures),
        .sockets = calloc((size_t)size, sizeof *group->sockets),
        .operands = calloc((size_t)size, sizeof *group->operands),
        .page_bytes = page_bytes,
        .edges = malloc(2 * page_bytes),
        .forks = forks,
        .spins = spins,
    };
    pthread_mutex_init(&group->turnstile, NULL);
    pthread_mutex_init(&group->lock, NULL);
    if (!group->peers || !group->signatures || !group->sockets || !group->operands || !group->edges) {
        discard(group);
        return ENOMEM;
    }
    group->bell = bell_of(&group->table, rank);
    for (int peer = 0; peer < size; peer++) {
        group->peers[peer].descriptors = members[peer];
        /* Nothing is sent there, so what can be read is the end. gVisor has no POLLRDHUP. */
        group->sockets[peer] = (struct pollfd){.fd = peer == rank ? -1 : members[peer].socket, .events = POLLIN};
    }
    list_init(&group->collectives);
    messages_init(group);
    int error = progress_start_thread(group);
    if (error)
        discard(group);
    else
        *opened = group;
    return error;
}

void plugshm_abort(struct plugshm *group) {
    if (!is_ours(group)) return;
    group_lock(group);
    fail_for(group, PLUGSHM_ABORTED, NOBODY);
    group_unlock(group);
}

void plugshm_close(struct plugshm *group) {
    if (!is_ours(group)) return;
    progress_stop_thread(group);
    give_up(group);
    atomic_store(&group->bell->has_left, !has_failed(group));
    list_free_items(&group->collectives);
    messages_free(group);
    windows_close(group);
    discard(group);
}

static void begin(struct plugshm *group, struct goal goal, int mode) {
    group->is_settled = false;
    if (mode == PLUGSHM_START) progress_briefly(group);
    if (mode == PLUGSHM_FINISH) progress_until(group, goal, FINISH_MICROSECONDS);
}

static int state_of(const struct plugshm *group, struct goal goal) {
    return is_reached(group, goal) ? PLUGSHM_DONE : has_failed(group) ? PLUGSHM_FAILED : PLUGSHM_PENDING;
}

int64_t plugshm_collective(struct plugshm *group, const struct plugshm_request *request, int mode) {
    if (!is_ours(group)) return PLUGSHM_FAILED;
    int64_t result = PLUGSHM_FAILED;
    group_lock(group);
    if (!has_failed(group) && rounds_queue(group, request)) {
        struct goal goal = {.ticket = group->queued};
        begin(group, goal, mode);
        if ((result = state_of(group, goal)) == PLUGSHM_PENDING) result = goal.ticket;
    }
    group_unlock(group);
    return result;
}

/* A small send waits for nothing, so nothing else would tell it that its peer is gone. */
static void check_receiver(struct plugshm *group, int peer) {
    int64_t now = nanoseconds_now();
    if (now >= group->next_look) {
        group->next_look = now + LOOK_NANOSECONDS;
        note_who_is_gone(group);
    }
    if (group->peers[peer].is_gone) fail_for(group, PLUGSHM_PEER_GONE, peer);
}

static int64_t start_message(struct plugshm *group, struct message wanted, int mode) {
    if (!is_ours(group)) return PLUGSHM_FAILED;
    int64_t result = PLUGSHM_FAILED;
    group_lock(group);
    struct goal goal = {.message = has_failed(group) ? NULL : messages_queue(group, wanted)};
    if (goal.message) {
        if (wanted.is_outgoing) check_receiver(group, wanted.peer);
        begin(group, goal, mode);
        result = state_of(group, goal);
        if (result == PLUGSHM_DONE && wanted.peer != PLUGSHM_ANY_RANK)
            message_collect(goal.message);
        else if (result != PLUGSHM_FAILED)
            result = (int64_t)(uintptr_t)goal.message;
    }
    group_unlock(group);
    return result;
}

int64_t plugshm_send(struct plugshm *group, const void *data, size_t bytes, int peer, int tag,
                     const struct plugshm_signature *signature, int mode) {
    struct message message = {.is_outgoing = true,
                              .source = data,
                              .bytes = bytes,
                              .peer = peer,
                              .tag = (uint32_t)tag,
                              .signature = *signature};
    return start_message(group, message, mode);
}

int64_t plugshm_recv(struct plugshm *group, void *data, size_t bytes, int peer, int tag,
                     const struct plugshm_signature *signature, int mode) {
    struct message message = {
        .target = data, .bytes = bytes, .peer = peer, .tag = (uint32_t)tag, .signature = *signature};
    return start_message(group, message, mode);
}

void plugshm_flush(struct plugshm *group) {
    if (!is_ours(group)) return;
    group_lock(group);
    progress_briefly(group);
    group_unlock(group);
}

static int wait_for(struct plugshm *group, struct goal goal, int microseconds) {
    if (!is_ours(group)) return PLUGSHM_FAILED;
    group_lock(group);
    if (!is_reached(group, goal)) progress_until(group, goal, microseconds);
    int result = state_of(group, goal);
    if (result == PLUGSHM_PENDING) note_who_is_gone(group);
    if (result == PLUGSHM_DONE && goal.message) result = message_collect(goal.message);
    group_unlock(group);
    return result;
}

int plugshm_wait_collective(struct plugshm *group, int64_t ticket, int microseconds) {
    return wait_for(group, (struct goal){.ticket = ticket}, microseconds);
}

int plugshm_wait_message(struct plugshm *group, int64_t ticket, int microseconds) {
    return wait_for(group, (struct goal){.message = (struct message *)(uintptr_t)ticket}, microseconds);
}

void plugshm_explain(struct plugshm *group, struct plugshm_failure *failure, struct plugshm_signature *signatures) {
    if (!is_ours(group)) {
        *failure = (struct plugshm_failure){.cause = group ? PLUGSHM_FORKED : PLUGSHM_ABORTED};
        return;
    }
    group_lock(group);
    *failure = group->failure;
    memcpy(signatures, group->signatures, (size_t)group->size * sizeof *signatures);
    group_unlock(group);
}
