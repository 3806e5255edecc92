/* The layout of the memory that a group shares. Each rank works it out from the size of the group alone.
 *
 * Another process can write anything here at any time. So a number that becomes a size, an offset or an index is read
 * once, into private memory, and checked there.
 */
#pragma once

#include <stddef.h>

#include "bell.h"
#include "plugshm.h"

_Static_assert(ATOMIC_INT_LOCK_FREE == 2 && ATOMIC_LLONG_LOCK_FREE == 2, "a lock would not work between processes");

enum { MOST_FUSED = 128, TRAYS = 8, LARGEST_GROUP = 4096 };

/* What one rank puts up in a round. Its data follows, at `slot_head_bytes`. */
struct slot {
    _Atomic uint64_t round;
    _Atomic uint64_t fused; /* How many collectives it has put up. */
    _Atomic int64_t lent;
    struct plugshm_call calls[MOST_FUSED];
    _Atomic uint64_t lengths[]; /* As in the request of an all-to-all. */
};

/* A ring of bytes from one rank to another. The counts only grow. */
struct channel {
    alignas(LINE) _Atomic uint64_t written;
    _Atomic uint32_t wants_room;
    alignas(LINE) _Atomic uint64_t read;
    _Atomic uint64_t delivered; /* Of the bytes that were sent unasked. */
    alignas(LINE) char bytes[];
};

/* Carries a piece of a long message. It belongs to the sender, and serves any receiver. */
struct tray {
    alignas(LINE) _Atomic uint32_t is_full;
    alignas(LINE) char bytes[];
};

struct table {
    char *base;
    size_t size;
    size_t cell_bytes, slot_bytes; /* A slot's data has one cell for each rank. */
    size_t slot_head_bytes, channel_bytes, tray_bytes;
    size_t slots_at, channels_at, trays_at, bytes;
};

struct table table_layout(int size, void *base);

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t most(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t round_up(size_t length, size_t unit) { return (length + unit - 1) / unit * unit; }

static inline struct bell *bell_of(const struct table *table, int rank) { return (struct bell *)table->base + rank; }

static inline struct slot *slot_of(const struct table *table, uint64_t round, int rank) {
    size_t index = round % 2 * table->size + (size_t)rank;
    return (struct slot *)(table->base + table->slots_at + index * (table->slot_head_bytes + table->slot_bytes));
}

static inline struct channel *channel_of(const struct table *table, int sender, int receiver) {
    size_t index = (size_t)sender * table->size + (size_t)receiver;
    return (struct channel *)(table->base + table->channels_at +
                              index * (sizeof(struct channel) + table->channel_bytes));
}

static inline struct tray *tray_of(const struct table *table, int sender, size_t number) {
    size_t index = (size_t)sender * TRAYS + number;
    return (struct tray *)(table->base + table->trays_at + index * (sizeof(struct tray) + table->tray_bytes));
}
