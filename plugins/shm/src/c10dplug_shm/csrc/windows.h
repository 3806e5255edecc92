/* A rank's view of its peers' arenas. */
#pragma once

#include "group.h"

/* Returns where these bytes of a peer's arena lie until the next call for that peer, or NULL if that failed the
 * group. */
char *window_on(struct plugshm *group, int rank, size_t start, size_t bytes);
void windows_close(struct plugshm *group);
