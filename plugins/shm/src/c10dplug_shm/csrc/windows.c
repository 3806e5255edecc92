#include "windows.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

enum { SHARE_OF_ADDRESSES = 16 }; /* Under ulimit -v, the rest is for the program. */

static void shut(struct window *window) {
    if (window->base) munmap(window->base, window->bytes);
    *window = (struct window){0};
}

static bool map(struct peer *peer, size_t start, size_t bytes) {
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, peer->descriptors.arena, (off_t)start);
    if (base == MAP_FAILED) return false;
    madvise(base, bytes, MADV_DONTDUMP); /* A core dump would fill the arena's holes. */
    peer->window = (struct window){base, start, bytes};
    return true;
}

static bool can_spare(const struct plugshm *group, size_t bytes) {
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) || bytes <= limit.rlim_cur / SHARE_OF_ADDRESSES / (size_t)group->size;
}

/* To the whole arena if there is room, so that it stays until that grows. */
static void move(struct plugshm *group, int rank, size_t start, size_t bytes) {
    struct peer *peer = &group->peers[rank];
    struct stat status;
    shut(&peer->window);
    if (fstat(peer->descriptors.arena, &status)) {
        fail_with_error(group, errno);
        return;
    }
    size_t whole = (size_t)status.st_size, slack = start % group->page_bytes;
    if (start > whole || bytes > whole - start)
        fail_for(group, PLUGSHM_CORRUPT, rank);
    else if (!(can_spare(group, whole) && map(peer, 0, whole)) && !map(peer, start - slack, bytes + slack))
        fail_with_error(group, errno);
}

char *window_on(struct plugshm *group, int rank, size_t start, size_t bytes) {
    const struct window *window = &group->peers[rank].window;
    if (start < window->start || bytes > window->bytes || start - window->start > window->bytes - bytes)
        move(group, rank, start, bytes);
    return window->base ? window->base + (start - window->start) : NULL;
}

void windows_close(struct plugshm *group) {
    for (int rank = 0; rank < group->size; rank++) shut(&group->peers[rank].window);
}
