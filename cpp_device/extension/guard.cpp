// Devices, streams and events as torch sees them. This is all that torch.accelerator, torch.Stream and torch.Event use.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "extension/extension.h"

namespace demo {
namespace {

using TimePoint = std::chrono::steady_clock::time_point;

thread_local c10::StreamId current_stream_ids[kMaxDevices] = {};

struct TimedEvent {
  Event event;
  std::shared_ptr<TimePoint> time;
};

Event event_of(void* handle) { return handle ? static_cast<TimedEvent*>(handle)->event : Event{}; }

int index_or_current(int index) {
  TORCH_CHECK_INDEX(index < device_count(), "there is no demo:", index, "; DEMO_DEVICES is ", device_count());
  return index < 0 ? current_device() : index;
}

c10::Device device_at(int index) { return {kDeviceType, static_cast<c10::DeviceIndex>(index)}; }

c10::Stream torch_stream(int device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, device_at(device), id);
}

struct GuardImpl final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return device_at(current_device()); }

  void setDevice(c10::Device device) const override {
    select_device(index_or_current(device.index()));
    open_device(current_device());
  }

  // A guard uses these two, and opens neither the device that it enters nor the one that it returns to.
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    select_device(index_or_current(device.index()));
    return previous;
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < device_count()) select_device(device.index());
  }

  c10::Stream getStream(c10::Device device) const override {
    int index = index_or_current(device.index());
    return torch_stream(index, current_stream_ids[index]);
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return torch_stream(index_or_current(device.index()), 0);
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<unsigned> turns[kMaxDevices];
    int index = index_or_current(device.index());
    open_device(index);
    return torch_stream(index, 1 + turns[index]++ % (kStreamsPerDevice - 1));
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    int index = device_of(stream_of(stream));
    return torch_stream(index, std::exchange(current_stream_ids[index], stream.id()));
  }

  void* getStreamNativeHandle(const c10::Stream stream) const override { return stream_of(stream); }
  bool queryStream(const c10::Stream& stream) const override { return query(demo::record(stream_of(stream))); }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(demo::record(stream_of(stream))); }
  void synchronizeDevice(const c10::DeviceIndex index) const override { synchronize_device(index_or_current(index)); }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    device_allocator().recordStream(memory, stream);
  }

  void record(void** handle, const c10::Stream& stream, const c10::DeviceIndex index,
              const c10::EventFlag flag) const override {
    TORCH_CHECK(index < 0 || index == stream.device_index(), "an event of ", device_at(index),
                " cannot be recorded on a stream of ", stream.device());
    open_device(stream.device_index());
    if (!*handle) *handle = new TimedEvent;
    auto& timed = *static_cast<TimedEvent*>(*handle);
    if (flag == c10::EventFlag::BACKEND_DEFAULT) {  // torch's name for enable_timing=True.
      timed.time = std::make_shared<TimePoint>();
      launch(stream_of(stream), [time = timed.time] { *time = std::chrono::steady_clock::now(); });
    }
    timed.event = demo::record(stream_of(stream));
  }

  void block(void* handle, const c10::Stream& stream) const override {
    wait_event(stream_of(stream), event_of(handle));
  }

  bool queryEvent(void* handle) const override { return query(event_of(handle)); }
  void synchronizeEvent(void* handle) const override { synchronize(event_of(handle)); }

  void destroyEvent(void* handle, const c10::DeviceIndex) const noexcept override {
    delete static_cast<TimedEvent*>(handle);
  }

  double elapsedTime(void* start, void* end, const c10::DeviceIndex) const override {
    auto time_of = [](void* handle) {
      auto* timed = static_cast<TimedEvent*>(handle);
      TORCH_CHECK(timed && timed->time && query(timed->event), "both events need enable_timing, and to have happened");
      return *timed->time;
    };
    return std::chrono::duration<double, std::milli>(time_of(end) - time_of(start)).count();
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, GuardImpl)

}  // namespace

Stream* current_stream(int device) { return stream_at(device, current_stream_ids[device]); }

Stream* stream_of(c10::Stream stream) {
  TORCH_CHECK_VALUE(stream.device_type() == kDeviceType, "expected a stream of the demo device, not ", stream);
  return stream_at(stream.device_index(), stream.id());
}

}  // namespace demo
