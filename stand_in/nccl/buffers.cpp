// NCCL's functions that allocate and register buffers. A registration is checked and recorded, and speeds up nothing.
#include "../cuda/journal.h"
#include "group.h"

using namespace stand_in;

namespace {

std::atomic<intptr_t> registrations_made = 0;

void* add_registration(Communicator& communicator, void* buffer) {
  void* registration = reinterpret_cast<void*>(++registrations_made);
  std::lock_guard lock(communicator.tables_mutex);
  communicator.registrations[registration] = buffer;
  return registration;
}

ncclResult_t deregister(const char* function, ncclComm_t handle, void* registration) {
  return nccl_call([&] {
    const auto communicator = Communicator::of(handle, function);
    if (!registration) return;
    std::lock_guard lock(communicator->tables_mutex);
    const auto entry = communicator->registrations.extract(registration);
    check(!entry.empty(), ncclInvalidUsage, "Deregister: Could not find handle");
    record_call(function, {{"comm", handle}, {"buffer", entry.mapped()}});
  });
}

}  // namespace

ncclResult_t ncclMemAlloc(void** buffer, size_t bytes) {
  return nccl_call([&] {
    if (const cudaError_t error = cudaMalloc(buffer, bytes)) throw error;
    record_call("ncclMemAlloc", {{"buffer", *buffer}, {"bytes", bytes}});
  });
}

ncclResult_t ncclMemFree(void* buffer) {
  record_call(__func__, {{"buffer", buffer}});
  return nccl_call([&] {
    if (const cudaError_t error = cudaFree(buffer)) throw error;
  });
}

ncclResult_t ncclCommRegister(const ncclComm_t handle, void* buffer, size_t bytes, void** registration) {
  record_call(__func__, {{"comm", handle}, {"buffer", buffer}, {"bytes", bytes}});
  return nccl_call([&] { *registration = add_registration(*Communicator::of(handle, "ncclCommRegister"), buffer); });
}

ncclResult_t ncclCommDeregister(const ncclComm_t handle, void* registration) {
  return deregister(__func__, handle, registration);
}

// Collective, unlike ncclCommRegister.
ncclResult_t ncclCommWindowRegister(ncclComm_t handle, void* buffer, size_t bytes, ncclWindow_t* window, int flags) {
  record_call(__func__, {{"comm", handle}, {"buffer", buffer}, {"bytes", bytes}, {"flags", flags}});
  return grouped_call([&] {
    const auto communicator = Communicator::of(handle, "ncclCommWindowRegister");
    communicator->require_ready();
    *window = static_cast<ncclWindow_t>(add_registration(*communicator, buffer));
    add_task(communicator, [communicator] { communicator->gather({Note::kWindow}); });
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t handle, ncclWindow_t window) {
  return deregister(__func__, handle, window);
}
