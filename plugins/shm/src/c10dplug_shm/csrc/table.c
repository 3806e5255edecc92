#include "table.h"

/* Each of `count` parts gets an equal share of a budget, within limits. The upper ones keep a piece in the cache until
 * it is read. The lower ones make the table grow beyond about 32 ranks. */
static size_t share(size_t budget, size_t count, size_t smallest, size_t largest) {
    return most(smallest, least(largest, budget / count)) / LINE * LINE;
}

struct table table_layout(int ranks, void *base) {
    size_t size = (size_t)ranks;
    struct table table = {.base = base, .size = size};

    table.cell_bytes = share(share(3 << 20, 2 * size, 32 << 10, 512 << 10), size, LINE, SIZE_MAX);
    table.slot_bytes = table.cell_bytes * size;
    table.slot_head_bytes = round_up(sizeof(struct slot) + 2 * size * sizeof(uint64_t), LINE);
    table.channel_bytes = share(512 << 10, size * size, 256, 64 << 10);
    table.tray_bytes = share(1 << 20, size * TRAYS, 8 << 10, 64 << 10);

    table.slots_at = size * sizeof(struct bell);
    table.channels_at = table.slots_at + 2 * size * (table.slot_head_bytes + table.slot_bytes);
    table.trays_at = table.channels_at + size * size * (sizeof(struct channel) + table.channel_bytes);
    table.bytes = table.trays_at + size * TRAYS * (sizeof(struct tray) + table.tray_bytes);
    return table;
}

size_t plugshm_table_bytes(int size) { return size < 1 || size > LARGEST_GROUP ? 0 : table_layout(size, NULL).bytes; }
