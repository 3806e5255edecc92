#include "messages.h"

#include <errno.h>
#include <string.h>

#include "channel.h"

/* A record's `number` is that of the offer, or in a PIECE that of the tray. */
enum { WHOLE = 1, OFFER, ACCEPTANCE, PIECE };

/* A WHOLE or an OFFER that came before its receive. */
struct arrival {
    struct link link;
    int peer;
    struct record record;
    char payload[];
};

static size_t longest_whole(const struct plugshm *group) { return group->table.channel_bytes / 4; }

/* How much a rank keeps of what one peer has sent unasked. */
static size_t allowance(const struct plugshm *group) { return 4 * group->table.channel_bytes; }

static size_t cost_of_keeping(size_t bytes) { return sizeof(struct arrival) + bytes; }

static struct link *bucket(struct link *buckets, uint32_t tag) { return &buckets[tag % TAG_BUCKETS]; }

static void for_each_list(struct plugshm *group, void (*visit)(struct link *)) {
    for (int index = 0; index < TAG_BUCKETS; index++) {
        visit(&group->expected[index]);
        visit(&group->unexpected[index]);
        visit(&group->offered[index]);
    }
    for (struct peer *peer = group->peers; peer < group->peers + group->size; peer++) {
        visit(&peer->unannounced);
        visit(&peer->sending);
        visit(&peer->unaccepted);
        visit(&peer->receiving);
    }
    visit(&group->ended);
}

void messages_init(struct plugshm *group) { for_each_list(group, list_init); }

void messages_free(struct plugshm *group) { for_each_list(group, list_free_items); }

static void end(struct plugshm *group, struct message *message) {
    message->has_ended = true;
    list_move(&group->ended, &message->link);
    group->pending_messages--;
}

int message_collect(struct message *message) {
    int peer = message->peer;
    list_remove(&message->link);
    free(message);
    return peer;
}

int message_misses(const struct plugshm *group, const struct message *message) {
    if (message->peer != PLUGSHM_ANY_RANK) return group->peers[message->peer].is_gone ? message->peer : NOBODY;
    int leavers = 0;
    for (int rank = 0; rank < group->size; rank++) {
        if (!group->peers[rank].is_gone) continue;
        if (!atomic_load(&bell_of(&group->table, rank)->has_left) || ++leavers == group->size - 1) return rank;
    }
    return NOBODY;
}

/* Receiving */

static bool matches(const struct message *receive, int peer, uint32_t tag) {
    return receive->tag == tag && (receive->peer == peer || receive->peer == PLUGSHM_ANY_RANK);
}

/* Returns whether the caller has to copy the payload of a WHOLE to the receive, which has then ended. */
static bool pair(struct plugshm *group, struct message *receive, int peer, struct record record) {
    if (record.bytes != receive->bytes || memcmp(&record.signature, &receive->signature, sizeof record.signature)) {
        group->signatures[peer] = record.signature;
        group->signatures[group->rank] = receive->signature;
        fail(group,
             (struct plugshm_failure){PLUGSHM_MESSAGES_DIFFER, peer, group->rank, 0, record.bytes, receive->bytes});
        return false;
    }
    receive->peer = peer;
    if (record.kind == OFFER) {
        receive->offer = record.number;
        list_move(&group->peers[peer].unaccepted, &receive->link);
        return false;
    }
    group->peers[peer].delivered += cost_of_keeping(record.bytes);
    atomic_store_explicit(&channel_of(&group->table, peer, group->rank)->delivered, group->peers[peer].delivered,
                          memory_order_relaxed);
    end(group, receive);
    return true;
}

static void expect(struct plugshm *group, struct message *receive) {
    list_append(bucket(group->expected, receive->tag), &receive->link);
    struct link *arrivals = bucket(group->unexpected, receive->tag);
    struct arrival *arrival = list_first(arrivals);
    while (arrival && !matches(receive, arrival->peer, arrival->record.tag))
        arrival = list_next(arrivals, &arrival->link);
    if (!arrival) return;
    if (pair(group, receive, arrival->peer, arrival->record)) memcpy(receive->target, arrival->payload, receive->bytes);
    list_remove(&arrival->link);
    free(arrival);
}

static void on_announcement(struct plugshm *group, int peer, struct record record) {
    size_t payload_bytes = record.kind == WHOLE ? record.bytes : 0;
    struct link *receives = bucket(group->expected, record.tag);
    struct message *receive = list_first(receives);
    while (receive && !matches(receive, peer, record.tag)) receive = list_next(receives, &receive->link);
    if (receive) {
        bool has_payload = pair(group, receive, peer, record);
        if (!has_failed(group)) channel_take(group, peer, receive->target, has_payload ? payload_bytes : 0);
        return;
    }
    struct arrival *arrival = malloc(sizeof *arrival + payload_bytes);
    if (!arrival) {
        fail_with_error(group, ENOMEM);
        return;
    }
    *arrival = (struct arrival){.peer = peer, .record = record};
    channel_take(group, peer, arrival->payload, payload_bytes);
    list_append(bucket(group->unexpected, record.tag), &arrival->link);
}

/* These two return false for a record that makes no sense. */

static bool on_acceptance(struct plugshm *group, int peer, struct record record) {
    struct link *sends = bucket(group->offered, record.tag);
    struct message *send = list_first(sends);
    while (send && (send->peer != peer || send->offer != record.number)) send = list_next(sends, &send->link);
    if (!send) return false;
    list_move(&group->peers[peer].sending, &send->link);
    channel_take(group, peer, NULL, 0);
    return true;
}

static bool on_piece(struct plugshm *group, int peer, struct record record) {
    struct message *receive = list_first(&group->peers[peer].receiving);
    if (!receive || record.number >= TRAYS) return false;
    if (record.bytes != least(group->table.tray_bytes, receive->bytes - receive->done)) return false;
    struct tray *tray = tray_of(&group->table, peer, record.number);
    memcpy(receive->target + receive->done, tray->bytes, record.bytes);
    atomic_store(&tray->is_full, 0);
    channel_take(group, peer, NULL, 0);
    bell_ring(bell_of(&group->table, peer), MESSAGES);
    if ((receive->done += record.bytes) == receive->bytes) end(group, receive);
    return true;
}

static size_t read_record(struct plugshm *group, int peer) {
    struct record record;
    ptrdiff_t following = channel_peek(group, peer, &record);
    if (following < 0) return 0;
    bool is_sound = false;
    if (record.kind == OFFER || (record.kind == WHOLE && record.bytes <= (uint64_t)following)) {
        on_announcement(group, peer, record);
        is_sound = true;
    } else if (record.kind == ACCEPTANCE) {
        is_sound = on_acceptance(group, peer, record);
    } else if (record.kind == PIECE) {
        is_sound = on_piece(group, peer, record);
    }
    if (!is_sound) fail_for(group, PLUGSHM_CORRUPT, peer);
    return SOME_WORK + (is_sound && record.kind != OFFER ? record.bytes : 0);
}

static size_t accept_offer(struct plugshm *group, int peer) {
    struct message *receive = list_first(&group->peers[peer].unaccepted);
    if (!receive || !channel_has_room(group, peer, 0)) return 0;
    channel_write(group, peer, (struct record){ACCEPTANCE, receive->tag, 0, receive->offer, receive->signature}, NULL,
                  0, MESSAGES);
    list_move(&group->peers[peer].receiving, &receive->link);
    return SOME_WORK;
}

/* Sending */

static bool can_send_unasked(const struct plugshm *group, const struct message *send) {
    struct channel *channel = channel_of(&group->table, group->rank, send->peer);
    uint64_t delivered = atomic_load_explicit(&channel->delivered, memory_order_relaxed);
    return send->bytes <= longest_whole(group) && group->peers[send->peer].sent_unasked - delivered < allowance(group);
}

/* Asked before writing, since a peer that has got all of a message may leave at once. */
static bool is_listening(struct plugshm *group, int peer) {
    if (atomic_load(&bell_of(&group->table, peer)->gave_up_at)) fail_for(group, PLUGSHM_PEER_GONE, peer);
    return !has_failed(group);
}

static size_t announce(struct plugshm *group, int rank) {
    struct peer *peer = &group->peers[rank];
    struct message *send = list_first(&peer->unannounced);
    if (!send || !is_listening(group, rank)) return 0;
    bool is_whole = can_send_unasked(group, send);
    if (!channel_has_room(group, rank, is_whole ? send->bytes : 0)) return 0;
    if (is_whole) { /* It wakes no thread, since this rank does not wait for it to be read. */
        channel_write(group, rank, (struct record){WHOLE, send->tag, send->bytes, 0, send->signature}, send->source,
                      send->bytes, QUIETLY);
        peer->sent_unasked += cost_of_keeping(send->bytes);
        end(group, send);
        return SOME_WORK + send->bytes;
    }
    send->offer = peer->offers++;
    channel_write(group, rank, (struct record){OFFER, send->tag, send->bytes, send->offer, send->signature}, NULL, 0,
                  MESSAGES);
    list_move(bucket(group->offered, send->tag), &send->link);
    return SOME_WORK;
}

/* Returns TRAYS if there is none. A peer that has stopped reading must not hold the trays that others need. */
static size_t find_tray(const struct plugshm *group, int peer) {
    size_t found = TRAYS, held = 0;
    for (size_t number = TRAYS; number--;) {
        if (!atomic_load(&tray_of(&group->table, group->rank, number)->is_full))
            found = number;
        else if (group->tray_users[number] == peer)
            held++;
    }
    return group->size > 2 && held >= TRAYS / 2 ? TRAYS : found;
}

static size_t send_piece(struct plugshm *group, int peer) {
    struct message *send = list_first(&group->peers[peer].sending);
    size_t number = send ? find_tray(group, peer) : TRAYS;
    if (number == TRAYS || !is_listening(group, peer) || !channel_has_room(group, peer, 0)) return 0;
    struct tray *tray = tray_of(&group->table, group->rank, number);
    size_t bytes = least(group->table.tray_bytes, send->bytes - send->done);
    memcpy(tray->bytes, send->source + send->done, bytes);
    atomic_store_explicit(&tray->is_full, 1, memory_order_relaxed);
    group->tray_users[number] = peer;
    channel_write(group, peer, (struct record){PIECE, send->tag, bytes, number, send->signature}, NULL, 0, MESSAGES);
    if ((send->done += bytes) == send->bytes) end(group, send);
    return SOME_WORK + bytes;
}

struct message *messages_queue(struct plugshm *group, struct message wanted) {
    bool is_from_any = wanted.peer == PLUGSHM_ANY_RANK && !wanted.is_outgoing;
    bool is_valid = is_from_any || (wanted.peer >= 0 && wanted.peer < group->size && wanted.peer != group->rank);
    struct message *message = is_valid ? malloc(sizeof *message) : NULL;
    if (!message) {
        fail_with_error(group, is_valid ? ENOMEM : EINVAL);
        return NULL;
    }
    *message = wanted;
    group->pending_messages++;
    if (message->is_outgoing)
        list_append(&group->peers[message->peer].unannounced, &message->link);
    else
        expect(group, message);
    return message;
}

size_t messages_advance(struct plugshm *group) {
    size_t moved = 0;
    for (int shift = 1; shift < group->size && group->pending_messages && !has_failed(group); shift++) {
        int peer = (group->rank + shift) % group->size;
        moved += read_record(group, peer);
        if (has_failed(group)) break;
        moved += accept_offer(group, peer);
        moved += announce(group, peer);
        moved += send_piece(group, peer);
    }
    return moved;
}
