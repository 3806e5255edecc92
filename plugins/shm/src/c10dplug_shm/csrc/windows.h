/* A rank's view of its peers' arenas. It is read-only, so not even a rank that wakes up late can change them. */
#pragma once

#include "group.h"

/* Returns where these bytes of a peer's arena can be read until the next call for that peer, or NULL if that failed the
 * group. */
const char *window_on(struct plugshm *group, int rank, size_t start, size_t bytes);
void windows_close(struct plugshm *group);
