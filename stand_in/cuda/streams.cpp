// The runtime's functions about streams.
#include <algorithm>

#include "capture.h"
#include "context.h"

using namespace stand_in;

namespace {

constexpr int kLeastPriority = 0, kGreatestPriority = -5;

Position end_for_the_host(cudaStream_t handle) {
  Stream& stream = stream_of(handle);
  forbid_during_capture_of(stream);
  forbid_by_capture_mode();
  return stream.end();
}

}  // namespace

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime_call([&] {
    open_context();
    if (least) *least = kLeastPriority;
    if (greatest) *greatest = kGreatestPriority;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return runtime_call([&] {
    // torch makes none of the other kind, which is ordered with the default stream.
    require(flags & cudaStreamNonBlocking, cudaErrorNotSupported);
    *stream = create_stream(std::clamp(priority, kGreatestPriority, kLeastPriority));
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, kLeastPriority);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call([&] { require(!is_default(stream), cudaErrorInvalidResourceHandle); });
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return runtime_call([&] { *priority = stream_of(stream).priority; });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return runtime_call([&] {
    require(end_for_the_host(stream).reached(), cudaErrorNotReady);
    require_no_fault();
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call([&] {
    end_for_the_host(stream).wait();
    require_no_fault();
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return runtime_call([&] {
    issue(stream_of(stream), [=](Stream& target) { target.enqueue([=] { function(data); }); });
  });
}

cudaError_t cudaStreamAddCallback(cudaStream_t handle, cudaStreamCallback_t callback, void* data, unsigned) {
  return runtime_call([&] {
    Stream& stream = stream_of(handle);
    forbid_during_capture_of(stream);
    stream.enqueue([=] { callback(handle, cudaSuccess, data); });
  });
}
