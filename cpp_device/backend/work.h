// An operation that is on a stream.
#pragma once

#include <c10/core/Event.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

namespace demo {

c10::Stream current_stream_of(c10::Device device);

class StreamWork final : public c10d::Work {
 public:
  // The operation ends with what `stream` holds now.
  StreamWork(c10::Stream stream, const std::vector<at::Tensor>& outputs);

  bool isCompleted() override { return end_.query(); }
  // Orders the current stream after the operation. The host waits only with a timeout, or for a barrier.
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { end_.block(current_stream_of(device_)); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  std::vector<at::Tensor> result() override { return future_->value().toTensorVector(); }

  bool is_barrier = false;

 private:
  c10::Device device_;
  c10::Event end_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace demo
