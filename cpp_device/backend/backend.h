// The c10d backend that a vendor might have so far. It treats streams as ProcessGroupNCCL does.
//
// It lacks gather, scatter, all-to-all, reduce_scatter of a list, splitting and a watchdog, and takes only contiguous
// tensors, of the library's dtypes and ops in a reduction.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "dccl/dccl.h"
#include "dccl/faults.h"

namespace demo {

class ProcessGroupDCCL final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  // Connects at once, and serves only that device.
  ProcessGroupDCCL(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, int device);
  ~ProcessGroupDCCL() override { abort(); }

  const std::string getBackendName() const override { return "dccl"; }
  void setSequenceNumberForGroup() override {}
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;

 private:
  struct Operands {
    dccl::Place place;
    Tensors inputs, outputs;
  };

  // `call` takes a stream, and calls the library.
  WorkPtr enqueue(Operands operands, bool is_async, c10::function_ref<dcclResult_t(dcclStream_t)> call);
  void follow_current_stream(dccl::Place place);
  WorkPtr work_for(const Operands& operands);
  dcclComm_t take_communicator();

  const dccl::SeededFault fault_{"DCCL_BACKEND_FAULT", {"no_wait", "wrong_event", "freed_early"}};
  const c10::Device device_;
  const c10::Stream own_stream_;
  std::optional<Operands> batch_;  // Of all members so far, while coalescing.
  std::mutex mutex_;  // Keeps an abort from freeing the communicator during a call.
  dcclComm_t communicator_ = nullptr;
};

}  // namespace demo
