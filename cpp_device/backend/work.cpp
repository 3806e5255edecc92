#include "backend/work.h"

#include <c10/core/StreamGuard.h>

#include <thread>

namespace demo {

c10::Stream current_stream_of(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

StreamWork::StreamWork(c10::Stream stream, const std::vector<at::Tensor>& outputs)
    : device_(stream.device()),
      end_(stream.device_type()),
      future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_})) {
  end_.record(stream);
  // The future is complete at once. It records the current stream, and makes its consumers' streams wait for that.
  c10::StreamGuard guard(stream);
  future_->markCompleted(outputs);
}

bool StreamWork::wait(std::chrono::milliseconds timeout) {
  synchronize();
  if (timeout != kNoTimeout) {
    auto deadline = std::chrono::steady_clock::now() + timeout;
    while (!isCompleted()) {
      TORCH_CHECK_WITH(DistBackendError, std::chrono::steady_clock::now() < deadline, "the operation timed out after ",
                       timeout.count(), " ms");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  } else if (is_barrier) {
    end_.synchronize();
  }
  return true;
}

}  // namespace demo
