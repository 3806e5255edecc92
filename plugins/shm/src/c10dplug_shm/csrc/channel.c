#include "channel.h"

#include <string.h>

static void copy_in(struct channel *channel, size_t capacity, uint64_t position, const void *source, size_t bytes) {
    size_t start = position % capacity, first = least(bytes, capacity - start);
    memcpy(channel->bytes + start, source, first);
    memcpy(channel->bytes, (const char *)source + first, bytes - first);
}

static void copy_out(const struct channel *channel, size_t capacity, uint64_t position, void *target, size_t bytes) {
    size_t start = position % capacity, first = least(bytes, capacity - start);
    memcpy(target, channel->bytes + start, first);
    memcpy((char *)target + first, channel->bytes, bytes - first);
}

static bool fits(struct plugshm *group, int peer, struct channel *channel, size_t bytes) {
    uint64_t unread = group->peers[peer].written - atomic_load(&channel->read);
    if (unread > group->table.channel_bytes) fail_for(group, PLUGSHM_CORRUPT, peer);
    return unread <= group->table.channel_bytes - bytes;
}

bool channel_has_room(struct plugshm *group, int peer, size_t payload_bytes) {
    struct channel *channel = channel_of(&group->table, group->rank, peer);
    size_t bytes = sizeof(struct record) + payload_bytes;
    if (fits(group, peer, channel, bytes)) return true;
    if (!atomic_exchange(&channel->wants_room, 1)) bell_ring(bell_of(&group->table, peer), MESSAGES);
    if (!fits(group, peer, channel, bytes)) return false;
    atomic_store(&channel->wants_room, 0); /* It read just before it was asked, and so will not answer. */
    return true;
}

void channel_write(struct plugshm *group, int peer, struct record record, const void *payload, size_t payload_bytes,
                   uint32_t topic) {
    struct channel *channel = channel_of(&group->table, group->rank, peer);
    uint64_t *written = &group->peers[peer].written;
    copy_in(channel, group->table.channel_bytes, *written, &record, sizeof record);
    if (payload_bytes) copy_in(channel, group->table.channel_bytes, *written + sizeof record, payload, payload_bytes);
    *written += sizeof record + payload_bytes;
    atomic_store(&channel->written, *written);
    bell_ring(bell_of(&group->table, peer), topic);
}

ptrdiff_t channel_peek(struct plugshm *group, int peer, struct record *record) {
    struct channel *channel = channel_of(&group->table, peer, group->rank);
    uint64_t read = group->peers[peer].read, unread = atomic_load(&channel->written) - read;
    if (!unread) return -1;
    if (unread < sizeof *record || unread > group->table.channel_bytes) {
        fail_for(group, PLUGSHM_CORRUPT, peer);
        return -1;
    }
    copy_out(channel, group->table.channel_bytes, read, record, sizeof *record);
    return (ptrdiff_t)(unread - sizeof *record);
}

void channel_take(struct plugshm *group, int peer, void *payload, size_t payload_bytes) {
    struct channel *channel = channel_of(&group->table, peer, group->rank);
    uint64_t *read = &group->peers[peer].read;
    if (payload_bytes)
        copy_out(channel, group->table.channel_bytes, *read + sizeof(struct record), payload, payload_bytes);
    *read += sizeof(struct record) + payload_bytes;
    atomic_store(&channel->read, *read);
    if (atomic_load(&channel->wants_room) && atomic_exchange(&channel->wants_room, 0))
        bell_ring(bell_of(&group->table, peer), MESSAGES);
}
