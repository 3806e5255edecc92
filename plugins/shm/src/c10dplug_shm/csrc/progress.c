#include "progress.h"

#include <poll.h>
#include <sched.h>
#include <signal.h>

#include "messages.h"
#include "rounds.h"

enum {
    BRIEF_BYTES = 64 << 10,
    CALLER_SPIN_NANOSECONDS = 200000,
    THREAD_SPIN_NANOSECONDS = 20000, /* It takes its time from the program's own work. */
};

/* Whoever waits for the lock holds the turnstile, so a thread that works piece by piece cannot keep it out. */
void group_lock(struct plugshm *group) {
    pthread_mutex_lock(&group->turnstile);
    pthread_mutex_lock(&group->lock);
    pthread_mutex_unlock(&group->turnstile);
}

void group_unlock(struct plugshm *group) { pthread_mutex_unlock(&group->lock); }

static size_t advance(struct plugshm *group) {
    group->seen = bell_read(group->bell);
    size_t moved = has_failed(group) ? 0 : rounds_advance(group);
    if (!has_failed(group)) moved += messages_advance(group);
    group->is_settled = !moved;
    return moved;
}

/* The news that must not be left until a caller comes. */
static uint32_t urgent_topics(const struct plugshm *group) {
    if (has_failed(group)) return 0;
    return (rounds_are_urgent(group) ? ROUNDS : 0) | (group->pending_messages ? MESSAGES : 0);
}

/* Has the peers wake the group's thread from now on. Returns whether there is work for it already. */
static bool listen_for_news(struct plugshm *group) {
    uint32_t topics = urgent_topics(group);
    if (!topics) return false;
    atomic_store(&group->bell->topics, topics);
    return !group->is_settled || bell_read(group->bell) != group->seen;
}

static void stop_listening(struct plugshm *group) {
    if (atomic_load(&group->bell->topics)) atomic_store(&group->bell->topics, 0);
}

static void attend(struct plugshm *group) {
    group->attendants++;
    stop_listening(group);
}

static void hand_over(struct plugshm *group) {
    if (--group->attendants) {
        if (!group->is_settled) bell_ring(group->bell, QUIETLY);
    } else if (listen_for_news(group)) {
        bell_knock(group->bell);
    }
}

bool is_reached(const struct plugshm *group, struct goal goal) {
    return goal.message ? goal.message->has_ended : group->finished >= goal.ticket;
}

static void advance_briefly(struct plugshm *group) {
    size_t moved = 0;
    do moved += advance(group);
    while (!group->is_settled && moved < BRIEF_BYTES);
}

void progress_briefly(struct plugshm *group) {
    attend(group);
    advance_briefly(group);
    hand_over(group);
}

/* A peer may have done its part before it left. So only an advance after this shows whether it is missed. */
void note_who_is_gone(struct plugshm *group) {
    if (poll(group->sockets, (nfds_t)group->size, 0) <= 0) return;
    for (int rank = 0; rank < group->size; rank++)
        if (group->sockets[rank].revents) group->peers[rank].is_gone = true;
}

static int32_t publish_core(const struct plugshm *group) {
    int32_t core = sched_getcpu() + 1;
    if (atomic_load(&group->bell->core) != core) atomic_store(&group->bell->core, core);
    return core;
}

static bool shares_its_core(const struct plugshm *group) {
    int32_t core = publish_core(group);
    for (int rank = 0; core && rank < group->size; rank++)
        if (rank != group->rank && atomic_load(&bell_of(&group->table, rank)->core) == core) return true;
    return false;
}

/* Linux may put two ranks on one core although there are enough, and spinning would then keep the peer from running.
 * Yielding, unlike sleeping, leaves both runnable, so the scheduler has a reason to move one. */
static void await_news(struct plugshm *group, uint32_t seen, int64_t now, int64_t deadline) {
    int64_t patience = now + CALLER_SPIN_NANOSECONDS < deadline ? now + CALLER_SPIN_NANOSECONDS : deadline;
    if (group->spins && (shares_its_core(group) ? bell_yield : bell_spin)(group->bell, seen, patience)) return;
    bell_sleep(group->bell, seen, deadline);
}

void progress_until(struct plugshm *group, struct goal goal, int microseconds) {
    int64_t deadline = nanoseconds_now() + (int64_t)microseconds * 1000;
    if (group->spins) publish_core(group);
    attend(group);
    while (!has_failed(group) && !is_reached(group, goal)) {
        advance_briefly(group);
        if (has_failed(group) || is_reached(group, goal)) break;
        bool is_stuck = group->is_settled;
        if (is_stuck) {
            int missed = goal.message ? message_misses(group, goal.message) : round_misses(group);
            if (missed != NOBODY) fail_for(group, PLUGSHM_PEER_GONE, missed);
        }
        int64_t now = nanoseconds_now();
        if (now >= deadline) break;
        uint32_t seen = group->seen;
        group_unlock(group);
        if (is_stuck) await_news(group, seen, now, deadline);
        group_lock(group);
    }
    hand_over(group);
}

/* Returns when a caller has taken over, or when the peers have been asked to knock. */
static void work_unattended(struct plugshm *group) {
    while (!group->attendants && !group->is_closing && urgent_topics(group)) {
        stop_listening(group);
        bool has_news = advance(group);
        uint32_t seen = group->seen;
        group_unlock(group);
        if (!has_news && group->spins)
            has_news = bell_spin(group->bell, seen, nanoseconds_now() + THREAD_SPIN_NANOSECONDS);
        group_lock(group);
        if (!has_news && !group->attendants && !listen_for_news(group)) return;
    }
}

static void *serve(void *argument) {
    struct plugshm *group = argument;
    for (;;) {
        uint32_t knocks = atomic_load(&group->bell->knocks);
        group_lock(group);
        work_unattended(group);
        bool is_closing = group->is_closing;
        group_unlock(group);
        if (is_closing) return NULL;
        bell_await_knock(group->bell, knocks);
    }
}

int progress_start_thread(struct plugshm *group) {
    sigset_t all, before; /* A signal should interrupt one of the program's threads. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&group->thread, NULL, serve, group);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) pthread_setname_np(group->thread, "plug-shm");
    return error;
}

void progress_stop_thread(struct plugshm *group) {
    group_lock(group);
    group->is_closing = true;
    group_unlock(group);
    bell_knock(group->bell);
    pthread_join(group->thread, NULL);
}
