/* Records from one rank to another, in order. Positions wrap within the channel, whatever the peer has written. */
#pragma once

#include "group.h"

struct record {
    uint32_t kind, tag;
    uint64_t bytes;
    uint64_t number;
    struct plugshm_signature signature;
};

/* If not, the peer is asked to read, and to ring when it has. */
bool channel_has_room(struct plugshm *group, int peer, size_t payload_bytes);
void channel_write(struct plugshm *group, int peer, struct record record, const void *payload, size_t payload_bytes,
                   uint32_t topic);

/* Copies the next record. Returns how many bytes have been written after it, or -1 if there is none. */
ptrdiff_t channel_peek(struct plugshm *group, int peer, struct record *record);
/* Removes that record, and copies its payload. */
void channel_take(struct plugshm *group, int peer, void *payload, size_t payload_bytes);
