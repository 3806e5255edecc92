// The runtime's functions about events.
#include <chrono>

#include "capture.h"
#include "context.h"

using namespace stand_in;

namespace {

using Clock = std::chrono::steady_clock;

class Event {
 public:
  struct Record {
    Mark mark;
    std::shared_ptr<Clock::time_point> time;  // To be read once the mark has been reached.
  };

  Event(int device, bool timed) : device(device), timed_(timed) {}

  void record(Stream& stream) {
    Record record;
    if (timed_ && !capture_id(stream)) {
      record.time = std::make_shared<Clock::time_point>();
      stream.submit([time = record.time] { *time = Clock::now(); });
    }
    record.mark = mark_end(stream);
    std::lock_guard lock(mutex_);
    last_ = std::move(record);
  }

  Record last() {
    std::lock_guard lock(mutex_);
    return last_;
  }

  const int device;

 private:
  const bool timed_;
  std::mutex mutex_;
  Record last_;
};

// Shared with the graphs that record it or wait for it.
std::shared_ptr<Event>& event_of(cudaEvent_t handle) {
  require(handle, cudaErrorInvalidResourceHandle);
  return *reinterpret_cast<std::shared_ptr<Event>*>(handle);
}

Event::Record record_for_the_host(cudaEvent_t handle) {
  Event::Record record = event_of(handle)->last();
  forbid_if_captured(record.mark);
  forbid_by_capture_mode();
  return record;
}

Clock::time_point time_of(cudaEvent_t handle) {
  const Event::Record record = record_for_the_host(handle);
  require(record.time != nullptr, cudaErrorInvalidResourceHandle);
  require(record.mark.position.reached(), cudaErrorNotReady);
  return *record.time;
}

}  // namespace

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  return runtime_call([&] {
    auto event = std::make_shared<Event>(open_context(), !(flags & cudaEventDisableTiming));
    *handle = reinterpret_cast<cudaEvent_t>(new std::shared_ptr<Event>(event));
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return runtime_call([&] { delete &event_of(handle); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream_handle, unsigned flags) {
  return runtime_call([&] {
    const auto event = event_of(handle);
    Stream& stream = stream_of(stream_handle);
    require(event->device == stream.device, cudaErrorInvalidResourceHandle);
    if (flags & cudaEventRecordExternal) {
      issue(stream, [event](Stream& target) { event->record(target); });
    } else {
      event->record(stream);
    }
  });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  return cudaEventRecordWithFlags(handle, stream, cudaEventRecordDefault);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned flags) {
  return runtime_call([&] {
    const auto event = event_of(handle);
    if (flags & cudaEventWaitExternal) {
      issue(stream_of(stream), [event](Stream& target) { target.follow(event->last().mark.position); });
    } else {
      wait_for(stream_of(stream), event->last().mark);
    }
  });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return runtime_call([&] {
    require(record_for_the_host(handle).mark.position.reached(), cudaErrorNotReady);
    require_no_fault();
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return runtime_call([&] {
    record_for_the_host(handle).mark.position.wait();
    require_no_fault();
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call(
      [&] { *milliseconds = std::chrono::duration<float, std::milli>(time_of(end) - time_of(start)).count(); });
}
