// The forms of the collectives that take a configuration. It only tunes them, so it is ignored.
#include <nccl.h>

#ifdef NCCL_COLLCONFIG_INITIALIZER

ncclResult_t ncclAllReduceConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t handle, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclAllReduce(input, output, count, type, op, handle, stream);
}

ncclResult_t ncclReduceConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                              int root, ncclComm_t handle, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclReduce(input, output, count, type, op, root, handle, stream);
}

ncclResult_t ncclReduceScatterConfig(const void* input, void* output, size_t count, ncclDataType_t type,
                                     ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclReduceScatter(input, output, count, type, op, handle, stream);
}

ncclResult_t ncclAllGatherConfig(const void* input, void* output, size_t count, ncclDataType_t type,
                                 ncclComm_t handle, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclAllGather(input, output, count, type, handle, stream);
}

ncclResult_t ncclBroadcastConfig(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t handle, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclBroadcast(input, output, count, type, root, handle, stream);
}

ncclResult_t ncclAlltoAllConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t handle,
                                cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclAlltoAll(input, output, count, type, handle, stream);
}

ncclResult_t ncclGatherConfig(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                              ncclComm_t handle, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclGather(input, output, count, type, root, handle, stream);
}

ncclResult_t ncclScatterConfig(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                               ncclComm_t handle, cudaStream_t stream, const ncclCollConfig_t*) {
  return ncclScatter(input, output, count, type, root, handle, stream);
}

#endif
