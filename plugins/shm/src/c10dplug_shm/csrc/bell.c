#include "bell.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SLEEPER = 1, RING = 2, BILLION = 1000000000 };

static void futex_wait(_Atomic uint32_t *word, uint32_t value, const struct timespec *limit) {
    syscall(SYS_futex, word, FUTEX_WAIT, value, limit, NULL, 0);
}

static void futex_wake(_Atomic uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

/* Not sched_yield, which would give a busy thread on this core a whole time slice. */
static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

int64_t nanoseconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * BILLION + now.tv_nsec;
}

uint32_t bell_read(struct bell *bell) { return atomic_load(&bell->rings) & ~(uint32_t)SLEEPER; }

void bell_ring(struct bell *bell, uint32_t topic) {
    if (atomic_fetch_add(&bell->rings, RING) & SLEEPER) {
        atomic_fetch_and(&bell->rings, ~(uint32_t)SLEEPER);
        futex_wake(&bell->rings);
    }
    if ((atomic_load(&bell->topics) & topic) && atomic_exchange(&bell->topics, 0)) bell_knock(bell);
}

bool bell_spin(struct bell *bell, uint32_t seen, int64_t deadline) {
    do {
        for (int turn = 0; turn < 16; turn++) {
            if (bell_read(bell) != seen) return true;
            relax();
        }
    } while (nanoseconds_now() < deadline);
    return false;
}

bool bell_yield(struct bell *bell, uint32_t seen, int64_t deadline) {
    while (bell_read(bell) == seen && nanoseconds_now() < deadline) sched_yield();
    return bell_read(bell) != seen;
}

void bell_sleep(struct bell *bell, uint32_t seen, int64_t deadline) {
    int64_t left = deadline - nanoseconds_now();
    if (left > 0 && (atomic_fetch_or(&bell->rings, SLEEPER) | SLEEPER) == (seen | SLEEPER))
        futex_wait(&bell->rings, seen | SLEEPER, &(struct timespec){left / BILLION, left % BILLION});
}

void bell_knock(struct bell *bell) {
    atomic_fetch_add(&bell->knocks, 1);
    futex_wake(&bell->knocks);
}

void bell_await_knock(struct bell *bell, uint32_t knocks) { futex_wait(&bell->knocks, knocks, NULL); }
