// The functions of dccl.h that enqueue nothing.
#include <cstring>

#include "dccl/communicator.h"
#include "dccl/errors.h"

using dccl::require;
using dccl::status_of;

dcclResult_t dcclGetVersion(int* version) {
  return status_of([&] {
    require(version, "version is NULL");
    *version = DCCL_VERSION_CODE;
  });
}

const char* dcclGetErrorString(dcclResult_t result) {
  switch (result) {
    case dcclSuccess: return "no error";
    case dcclUnhandledDeviceError: return "unhandled device error";
    case dcclSystemError: return "a system call failed";
    case dcclInvalidArgument: return "invalid argument";
    case dcclInvalidUsage: return "invalid usage";
    case dcclRemoteError: return "a peer has exited or aborted";
  }
  return "unknown status";
}

const char* dcclGetLastError(dcclComm_t) { return dccl::last_error.c_str(); }

dcclResult_t dcclGetUniqueId(dcclUniqueId* id) {
  return status_of([&] {
    require(id, "id is NULL");
    *id = {};
    dccl::random_name().copy(id->internal, sizeof id->internal - 1);
  });
}

dcclResult_t dcclCommInitRank(dcclComm_t* comm, int size, dcclUniqueId id, int rank) {
  return status_of([&] {
    require(comm, "comm is NULL");
    require(0 <= rank && rank < size, "the rank is not below the size");
    std::string name(id.internal, strnlen(id.internal, sizeof id.internal));
    require(name.starts_with("dccl-") && name.size() < 64, "the id is not from dcclGetUniqueId");
    *comm = new dcclComm{std::make_shared<dccl::Communicator>(name, rank, size, demo::current_device())};
  });
}

dcclResult_t dcclCommSplit(dcclComm_t comm, int color, int key, dcclComm_t* child, void*) {
  return status_of([&] {
    require(comm && child, "a communicator is NULL");
    auto part = std::shared_ptr(comm->communicator)->split(color, key);
    *child = part ? new dcclComm{part} : nullptr;
  });
}

dcclResult_t dcclCommGetAsyncError(dcclComm_t comm, dcclResult_t* error) {
  return status_of([&] {
    require(comm && error, "an argument is NULL");
    *error = comm->communicator->async_error();
  });
}

dcclResult_t dcclCommDestroy(dcclComm_t comm) {
  if (comm && !demo::in_bad_fork()) comm->communicator->drain();
  return dcclCommAbort(comm);
}

dcclResult_t dcclCommAbort(dcclComm_t comm) {
  if (comm && !demo::in_bad_fork()) {  // A child shares its parent's sockets, and must not shut them down.
    comm->communicator->abort();
    delete comm;
  }
  return dcclSuccess;
}

dcclResult_t dcclMemAlloc(void** memory, size_t bytes) {
  return status_of([&] {
    require(memory, "memory is NULL");
    demo::open_device(demo::current_device());
    *memory = demo::allocate(bytes);
    if (!*memory) throw dccl::Error(dcclSystemError, "cannot allocate " + std::to_string(bytes) + " bytes");
  });
}

dcclResult_t dcclMemFree(void* memory) {
  return status_of([&] { demo::free_after(memory, {}); });
}
