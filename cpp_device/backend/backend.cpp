// The backend's life, and how it orders streams.
#include "backend/backend.h"

#include <c10/core/DeviceGuard.h>

#include "backend/work.h"

namespace demo {
namespace {

const c10::impl::DeviceGuardImplInterface& accelerator() { return *c10::impl::getDeviceGuardImpl(c10::kPrivateUse1); }

void check(dcclResult_t status) {
  TORCH_CHECK_WITH(DistBackendError, status == dcclSuccess, "dccl: ", dcclGetErrorString(status), ": ",
                   dcclGetLastError(nullptr));
}

dcclUniqueId agree_on_id(c10d::Store& store, int rank) {
  // A store may outlive a group, and then still has the old id.
  std::string key = "dccl/id/" + std::to_string(store.add("dccl/connections/" + std::to_string(rank), 1));
  dcclUniqueId id = {};
  if (rank == 0) {
    check(dcclGetUniqueId(&id));
    store.set(key, std::string(id.internal, sizeof id.internal));
  } else {
    store.get_to_str(key).copy(id.internal, sizeof id.internal);
  }
  return id;
}

}  // namespace

ProcessGroupDCCL::ProcessGroupDCCL(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, int device)
    : Backend(rank, size), device_(c10::kPrivateUse1, device), own_stream_(accelerator().getNewStream(device_)) {
  c10::DeviceGuard guard(device_);
  check(dcclCommInitRank(&communicator_, size, agree_on_id(*store, rank), rank));
}

c10d::ErrorType ProcessGroupDCCL::getError() {
  std::lock_guard lock(mutex_);
  dcclResult_t error = dcclSuccess;
  if (communicator_) check(dcclCommGetAsyncError(communicator_, &error));
  return error == dcclSuccess ? c10d::ErrorType::SUCCESS : c10d::ErrorType::COMM_ERROR;
}

dcclComm_t ProcessGroupDCCL::take_communicator() {
  std::lock_guard lock(mutex_);
  return std::exchange(communicator_, nullptr);
}

void ProcessGroupDCCL::abort() { dcclCommAbort(take_communicator()); }

void ProcessGroupDCCL::shutdown() { check(dcclCommDestroy(take_communicator())); }

// A blocking call goes on the current stream and has no work. Any other goes on the backend's own stream.
auto ProcessGroupDCCL::enqueue(Operands operands, bool is_async, c10::function_ref<dcclResult_t(dcclStream_t)> call)
    -> WorkPtr {
  for (const Tensors* tensors : {&operands.inputs, &operands.outputs}) {
    for (const at::Tensor& tensor : *tensors) {
      TORCH_CHECK_VALUE(tensor.device() == device_, "the group is on ", device_, ", and a tensor on ", tensor.device());
      TORCH_CHECK_VALUE(tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg(), "tensors must be contiguous");
    }
  }
  std::lock_guard lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, communicator_, "the group has been aborted or shut down");
  if (!is_async && !batch_) {
    check(call(accelerator().getStreamNativeHandle(current_stream_of(device_))));
    return nullptr;
  }
  if (batch_ && batch_->place.empty()) batch_->place = dccl::place_of_group(operands.place);
  follow_current_stream(batch_ ? batch_->place : operands.place);
  check(call(accelerator().getStreamNativeHandle(own_stream_)));
  if (!batch_) return work_for(operands);
  std::ranges::move(operands.inputs, std::back_inserter(batch_->inputs));
  std::ranges::move(operands.outputs, std::back_inserter(batch_->outputs));
  return nullptr;
}

// The kernels that produce the inputs may not have run yet.
void ProcessGroupDCCL::follow_current_stream(dccl::Place place) {
  if (fault_.is("no_wait", place)) return;
  c10::Event produced(device_.type());
  produced.record(current_stream_of(device_));
  produced.block(own_stream_);
}

auto ProcessGroupDCCL::work_for(const Operands& operands) -> WorkPtr {
  // The caller may free a tensor now, and the allocator would hand its memory out before the operation has run.
  if (!fault_.is("freed_early", operands.place)) {
    for (const Tensors* tensors : {&operands.inputs, &operands.outputs}) {
      for (const at::Tensor& tensor : *tensors) {
        accelerator().recordDataPtrOnStream(tensor.storage().data_ptr(), own_stream_);
      }
    }
  }
  bool is_misplaced = fault_.is("wrong_event", operands.place);
  return c10::make_intrusive<StreamWork>(is_misplaced ? current_stream_of(device_) : own_stream_, operands.outputs);
}

void ProcessGroupDCCL::startCoalescing() {
  TORCH_CHECK(!batch_, "the group is coalescing already");
  check(dcclGroupStart());
  batch_.emplace();
}

auto ProcessGroupDCCL::endCoalescing() -> WorkPtr {
  TORCH_CHECK(batch_, "the group is not coalescing");
  Operands members = *std::exchange(batch_, std::nullopt);
  check(dcclGroupEnd());
  return work_for(members);
}

}  // namespace demo
