/* The core of plug-shm: collectives and messages between the ranks of one host. core.py mirrors this file.
 *
 * Starting an operation never waits for a peer for longer than a millisecond. The operation then moves in any thread
 * that is inside a call of its group, or else in the group's own thread. Any thread may make any call at any time,
 * except that plugshm_close comes last.
 *
 * The first failure fails the whole group. Once a call has reported it, this process touches no buffer again.
 * Nor can a peer, however late, and a collective that one rank has given up fails on those that come late.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define PLUGSHM_API __attribute__((visibility("default")))

enum plugshm_kind {
    PLUGSHM_ALL_REDUCE,
    PLUGSHM_REDUCE,
    PLUGSHM_REDUCE_SCATTER,
    PLUGSHM_BROADCAST,
    PLUGSHM_ALL_GATHER,
    PLUGSHM_GATHER,
    PLUGSHM_SCATTER,
    PLUGSHM_ALL_TO_ALL,
    PLUGSHM_BARRIER,
    PLUGSHM_KINDS,
};

enum plugshm_dtype {
    PLUGSHM_FLOAT16,
    PLUGSHM_BFLOAT16,
    PLUGSHM_FLOAT32,
    PLUGSHM_FLOAT64,
    PLUGSHM_INT8,
    PLUGSHM_UINT8,
    PLUGSHM_INT32,
    PLUGSHM_INT64,
    PLUGSHM_DTYPES,
};

enum plugshm_op {
    PLUGSHM_SUM,
    PLUGSHM_PRODUCT,
    PLUGSHM_MIN,
    PLUGSHM_MAX,
    PLUGSHM_BAND,
    PLUGSHM_BOR,
    PLUGSHM_BXOR,
    PLUGSHM_OPS,
};

/* How much a call does once it has queued its operation. */
enum plugshm_mode {
    PLUGSHM_HOLD,   /* Nothing: more is coming, and then plugshm_flush. */
    PLUGSHM_START,  /* A little, without waiting. */
    PLUGSHM_FINISH, /* All of it, if that takes less than a millisecond. */
};

/* A call that starts an operation returns DONE, FAILED, or a positive ticket to wait for. */
enum { PLUGSHM_DONE = 0, PLUGSHM_FAILED = -1, PLUGSHM_PENDING = -2 };
enum { PLUGSHM_ANY_RANK = -1, PLUGSHM_NOT_LENT = -1 };

/* Up to here a copy costs less than another meeting, so a lent input is staged like any other. */
enum { PLUGSHM_STAGED_BYTES = 128 << 10 };

/* Stands for the program's own call. The core only compares it. */
struct plugshm_signature {
    uint8_t bytes[32];
};

/* What the ranks must agree on. A field that means nothing for the kind is 0. */
struct plugshm_call {
    uint64_t count; /* The elements of one rank's block. */
    uint32_t root;
    uint8_t kind, dtype, op, zero;
    struct plugshm_signature signature;
};

struct plugshm_request {
    struct plugshm_call call;
    void *output;
    const void *input;
    int64_t lent;       /* Where the input starts in this rank's arena. */
    uint64_t lengths[]; /* Of an all-to-all: the bytes for each rank, and then the bytes from each. */
};

enum plugshm_cause {
    PLUGSHM_HEALTHY,
    PLUGSHM_ABORTED,
    PLUGSHM_FORKED,
    PLUGSHM_PEER_GONE,
    PLUGSHM_CALLS_DIFFER,
    PLUGSHM_SPLITS_DIFFER,
    PLUGSHM_MESSAGES_DIFFER,
    PLUGSHM_CORRUPT,
    PLUGSHM_SYSTEM,
};

struct plugshm_failure {
    int32_t cause, peer, receiver, error_number;
    uint64_t sent, expected;
};

/* Descriptors that the caller keeps open until plugshm_close. The socket only tells when its rank is gone. */
struct plugshm_member {
    int32_t socket, arena;
};

struct plugshm;

/* A digest of the sources that this library was built from. */
PLUGSHM_API const char *plugshm_version(void);

/* The size of the table: the memory, at first all zero, that a group shares. */
PLUGSHM_API size_t plugshm_table_bytes(int size);

/* Returns 0 or an error number. `spins` says whether each rank has a core to itself. */
PLUGSHM_API int plugshm_open(struct plugshm **opened, int rank, int size, void *table, size_t table_bytes,
                             const struct plugshm_member *members, int spins);
PLUGSHM_API void plugshm_abort(struct plugshm *group);
PLUGSHM_API void plugshm_close(struct plugshm *group);

PLUGSHM_API int64_t plugshm_collective(struct plugshm *group, const struct plugshm_request *request, int mode);
PLUGSHM_API int64_t plugshm_send(struct plugshm *group, const void *data, size_t bytes, int peer, int tag,
                                 const struct plugshm_signature *signature, int mode);
/* A receive from any rank always gets a ticket. */
PLUGSHM_API int64_t plugshm_recv(struct plugshm *group, void *data, size_t bytes, int peer, int tag,
                                 const struct plugshm_signature *signature, int mode);
PLUGSHM_API void plugshm_flush(struct plugshm *group);

/* Returns DONE, FAILED or PENDING. Collectives end in order, so a ticket stands for all before it too. */
PLUGSHM_API int plugshm_wait_collective(struct plugshm *group, int64_t ticket, int microseconds);
/* Returns FAILED, PENDING, or the peer's rank, which uses up the ticket. */
PLUGSHM_API int plugshm_wait_message(struct plugshm *group, int64_t ticket, int microseconds);

/* `signatures` has room for one of each rank. It gets those of the calls, or of the two messages, that differ. */
PLUGSHM_API void plugshm_explain(struct plugshm *group, struct plugshm_failure *failure,
                                 struct plugshm_signature *signatures);
