/* What each collective writes to its slot in a round, and reads from the others'. A long one goes piece by piece. */
#pragma once

#include "group.h"

struct span {
    size_t start, bytes;
};

enum stage {
    STAGING,   /* Its data goes through the slots. */
    LENDING,   /* It tells where its input lies, and learns whether all ranks do. */
    IN_PLACE,  /* It works on the peers' inputs where they lie, with no meetings. */
    RETURNING, /* It meets once more, so that no rank reuses an input that another is working on. */
};

struct collective {
    struct link link;
    struct plugshm_call call;
    char *output;
    const char *input;
    int64_t lent;
    size_t bytes; /* Of one rank's block. In an all-to-all, of the longest between any two ranks. */
    size_t output_bytes, input_bytes;
    size_t piece_bytes; /* How much of a block moves in one round. */
    size_t footprint;   /* How much of a slot that takes. */
    bool takes_one_round, in_shares;

    enum stage stage;
    size_t done;      /* Bytes of each block. */
    struct span body; /* Of an all-reduce in place: what lies in whole pages on every rank. */
    size_t at;        /* Where its data starts in the slots of this round. */
    uint64_t lengths[];
};

/* Returns NULL if that failed the group. */
struct collective *collective_create(struct plugshm *group, const struct plugshm_request *request);
void collective_write(struct plugshm *group, const struct collective *collective);
/* Returns whether the collective has ended. */
bool collective_read(struct plugshm *group, struct collective *collective);

/* One rank's share of some bytes, cut between cache lines. */
static inline struct span share_of(const struct plugshm *group, struct span whole, int rank) {
    size_t size = (size_t)group->size, bytes = round_up((whole.bytes + size - 1) / size, LINE);
    size_t start = least((size_t)rank * bytes, whole.bytes);
    return (struct span){whole.start + start, least(bytes, whole.bytes - start)};
}
