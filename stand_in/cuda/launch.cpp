// Launching kernels. Of those compiled for a GPU, only that of torch.cuda._sleep runs; any other fails by name.
#include "launch.h"

#include <chrono>
#include <set>
#include <thread>
#include <unordered_map>

#include "capture.h"
#include "context.h"
#include "journal.h"

namespace stand_in {

bool run_kernel_if_idle(cudaStream_t handle, const Job& kernel) {
  Stream* stream = nullptr;
  return !runtime_call([&] { stream = &stream_of(handle); }) && !capture_id(*stream) && stream->run_if_idle(kernel);
}

void load_kernel(cudaStream_t handle, const std::string& name) {
  static auto& mutex = *new std::mutex;
  static auto& loaded = *new std::set<std::pair<int, std::string>>;
  if (!setting("C10DPLUG_STAND_IN_LAZY_LOADING", 0)) return;
  runtime_call([&] {
    Stream& stream = stream_of(handle);
    std::unique_lock lock(mutex);
    const bool is_new = loaded.emplace(stream.device, name).second;
    lock.unlock();
    if (is_new && !capture_id(stream)) drain_device(stream.device);
  });
}

cudaError_t launch_kernel(cudaStream_t stream, Job kernel) {
  return runtime_call([&] {
    issue_job(stream_of(stream), [kernel = std::move(kernel)] {
      try {
        kernel();
      } catch (const std::exception& error) {
        const std::string text = error.what();
        fault(text.substr(0, text.find('\n')));
      }
    });
  });
}

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local std::vector<Configuration> configurations;

struct Names {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> of_kernels;
};

// A library may register its kernels before this one's variables are initialised.
Names& names() {
  static auto& names = *new Names;
  return names;
}

std::string name_of(const void* kernel) {
  std::lock_guard lock(names().mutex);
  const auto found = names().of_kernels.find(kernel);
  return found == names().of_kernels.end() ? "without a name" : found->second;
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  return runtime_call([&] {
    const std::string name = name_of(kernel);
    if (name.find("spin_kernel") == std::string::npos) {
      say("the GPU kernel " + name + " is not modelled");
      throw cudaErrorNoKernelImageForDevice;
    }
    const std::chrono::microseconds duration(*static_cast<int64_t*>(arguments[0]) / kCyclesPerMicrosecond);
    issue(stream_of(stream), [=](Stream& target) { target.enqueue([=] { std::this_thread::sleep_for(duration); }); });
  });
}

// What nvcc's generated code calls. The declarations are in crt/host_runtime.h, which only nvcc can include.
extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* module;
  return &module;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, uint3*, uint3*, dim3*, dim3*,
                            int*) {
  std::lock_guard lock(names().mutex);
  names().of_kernels[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  const Configuration last = configurations.back();
  configurations.pop_back();
  *grid = last.grid, *block = last.block, *shared_bytes = last.shared_bytes, *stream = last.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t* handle, const void* kernel) {
  *handle = static_cast<cudaKernel_t>(const_cast<void*>(kernel));
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
}
