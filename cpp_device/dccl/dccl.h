// dccl: the demo device's collective library. Its functions, numbers and rules are NCCL's.
//
// An operation is enqueued on the stream that it is given, and those of a communicator run in the order issued. When a
// peer is lost, the operation stays on its stream and dcclCommGetAsyncError tells, until dcclCommAbort.
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DCCL_VERSION_CODE 10000  // 1.0.0
#define DCCL_SPLIT_NOCOLOR (-1)

typedef struct dcclComm* dcclComm_t;
typedef void* dcclStream_t;  // NULL is the default stream of the communicator's device.
typedef struct {
  char internal[128];
} dcclUniqueId;

typedef enum {
  dcclSuccess = 0,
  dcclUnhandledDeviceError = 1,
  dcclSystemError = 2,
  dcclInvalidArgument = 4,
  dcclInvalidUsage = 5,
  dcclRemoteError = 6,
} dcclResult_t;

typedef enum {
  dcclInt8 = 0,
  dcclUint8 = 1,
  dcclInt32 = 2,
  dcclUint32 = 3,
  dcclInt64 = 4,
  dcclUint64 = 5,
  dcclFloat16 = 6,
  dcclFloat32 = 7,
  dcclFloat64 = 8,
  dcclBfloat16 = 9,
} dcclDataType_t;

typedef enum { dcclSum = 0, dcclProd = 1, dcclMax = 2, dcclMin = 3, dcclAvg = 4 } dcclRedOp_t;

dcclResult_t dcclGetVersion(int* version);
const char* dcclGetErrorString(dcclResult_t result);
// The cause of this thread's latest failed call. `comm` is unused.
const char* dcclGetLastError(dcclComm_t comm);

dcclResult_t dcclGetUniqueId(dcclUniqueId* id);
// Connects on the current device, and returns when all ranks have called it. They have to be on one host.
dcclResult_t dcclCommInitRank(dcclComm_t* comm, int size, dcclUniqueId id, int rank);
dcclResult_t dcclCommSplit(dcclComm_t comm, int color, int key, dcclComm_t* child, void* config);
dcclResult_t dcclCommGetAsyncError(dcclComm_t comm, dcclResult_t* error);
// Both free the handle. The first lets the operations finish. After the second, none of them touches its buffers.
dcclResult_t dcclCommDestroy(dcclComm_t comm);
dcclResult_t dcclCommAbort(dcclComm_t comm);

// A thread's operations between these are enqueued at the end, and their sends and receives progress together.
dcclResult_t dcclGroupStart(void);
dcclResult_t dcclGroupEnd(void);

dcclResult_t dcclMemAlloc(void** memory, size_t bytes);
// Frees at once, whatever is still queued.
dcclResult_t dcclMemFree(void* memory);

dcclResult_t dcclAllReduce(const void* input, void* output, size_t count, dcclDataType_t type, dcclRedOp_t op,
                           dcclComm_t comm, dcclStream_t stream);
dcclResult_t dcclReduce(const void* input, void* output, size_t count, dcclDataType_t type, dcclRedOp_t op, int root,
                        dcclComm_t comm, dcclStream_t stream);
dcclResult_t dcclBroadcast(const void* input, void* output, size_t count, dcclDataType_t type, int root,
                           dcclComm_t comm, dcclStream_t stream);
// In these two, `count` is that of one rank's block.
dcclResult_t dcclReduceScatter(const void* input, void* output, size_t count, dcclDataType_t type, dcclRedOp_t op,
                               dcclComm_t comm, dcclStream_t stream);
dcclResult_t dcclAllGather(const void* input, void* output, size_t count, dcclDataType_t type, dcclComm_t comm,
                           dcclStream_t stream);
// As in RCCL. Each array has an entry for each rank, counts elements, and is read before the call returns.
dcclResult_t dcclAllToAllv(const void* input, const size_t* input_counts, const size_t* input_offsets, void* output,
                           const size_t* output_counts, const size_t* output_offsets, dcclDataType_t type,
                           dcclComm_t comm, dcclStream_t stream);
dcclResult_t dcclSend(const void* input, size_t count, dcclDataType_t type, int peer, dcclComm_t comm,
                      dcclStream_t stream);
dcclResult_t dcclRecv(void* output, size_t count, dcclDataType_t type, int peer, dcclComm_t comm, dcclStream_t stream);

#ifdef __cplusplus
}
#endif
