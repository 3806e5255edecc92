#include "context.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "journal.h"

namespace stand_in {
namespace {

struct Device {
  Device(int index, int physical) : physical(physical), streams{new Stream(index)}, default_stream(*streams[0]) {}

  const int physical;
  std::atomic<bool> has_context = false;
  std::mutex mutex;
  std::vector<Stream*> streams;
  Stream& default_stream;
};

auto& devices = *new std::deque<Device>;
std::atomic<bool> forked = false, faulted = false;
thread_local int current = 0;
thread_local bool bound = false;
thread_local cudaError_t last_error = cudaSuccess;

void find_devices() {
  const int count = physical_device_count();
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) {
    for (int index = 0; index < count; ++index) devices.emplace_back(index, index);
    return;
  }
  std::istringstream list(visible);
  for (int physical; list >> physical && physical >= 0 && physical < count; list.ignore()) {
    devices.emplace_back(devices.size(), physical);
  }
}

bool is_loaded(const char* library) { return library && dlopen(library, RTLD_LAZY | RTLD_NOLOAD); }

// Done here, and not from Python, so that it holds whatever a process does to its path or its site modules.
bool load_kernels() {
  if (!is_loaded("libtorch_cuda.so")) return true;
  const char* kernels = std::getenv("STAND_IN_KERNELS");
  if (!kernels || !is_loaded(std::getenv("STAND_IN_TORCH"))) {
    say("built for another installation of torch: start run.py with the Python that the command uses");
    return false;
  }
  if (dlopen(kernels, RTLD_NOW)) return true;
  say(dlerror());
  return false;
}

}  // namespace

void initialise() {
  static const bool usable = [] {
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    find_devices();
    return load_kernels();
  }();
  require(usable && !forked, cudaErrorInitializationError);
  require(!devices.empty(), cudaErrorNoDevice);
}

cudaError_t remember_error(cudaError_t error) { return last_error = error; }

void fault(const std::string& cause) {
  record_violation("a kernel failed: " + cause);
  faulted = true;
}

void require_no_fault() { require(!faulted, cudaErrorLaunchFailure); }

int physical_device_count() { return setting("C10DPLUG_STAND_IN_GPUS", 2); }
int device_count() { return devices.size(); }
int physical_index(int device) { return devices[device].physical; }
void require_device(int device) { require(device >= 0 && device < device_count(), cudaErrorInvalidDevice); }

int current_device() { return current; }

int open_context() {
  devices[current].has_context = bound = true;
  return current;
}

void set_device(int device) {
  require_device(device);
  current = device;
  open_context();  // Since CUDA 12.
}

bool has_context(int device) { return device >= 0 && device < device_count() && devices[device].has_context; }
bool thread_has_context() { return bound; }

cudaStream_t create_stream(int priority) {
  Device& device = devices[open_context()];
  std::lock_guard lock(device.mutex);
  return reinterpret_cast<cudaStream_t>(device.streams.emplace_back(new Stream(current, priority)));
}

Stream& default_stream(int device) { return devices[device].default_stream; }

bool is_default(cudaStream_t handle) { return !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread; }

Stream& stream_of(cudaStream_t handle) {
  return is_default(handle) ? default_stream(open_context()) : *reinterpret_cast<Stream*>(handle);
}

void drain_device(int device) {
  std::vector<Position> ends;
  {
    std::lock_guard lock(devices[device].mutex);
    for (Stream* stream : devices[device].streams) ends.push_back(stream->end());
  }
  for (const Position& end : ends) end.wait();
}

}  // namespace stand_in

cudaError_t cudaGetLastError() { return std::exchange(stand_in::last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return stand_in::last_error; }

extern "C" bool stand_in_has_context(int device) { return stand_in::has_context(device); }

// The body of each function of the runtime that is not written here; see build.py.
extern "C" int stand_in_unmodelled_cuda(const char* function) {
  stand_in::say(std::string(function) + " is not modelled");
  return stand_in::remember_error(cudaErrorNotSupported);
}
