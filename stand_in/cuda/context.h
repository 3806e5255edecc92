// The process's devices, their contexts and streams, and how a call of the runtime begins and fails.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "stream.h"

namespace stand_in {

constexpr int kMostDevices = 64;
constexpr size_t kDeviceBytes = size_t{16} << 30;
constexpr long kCyclesPerMicrosecond = 2'000;

// Inside the stand-in, a failure is a thrown cudaError_t.
inline void require(bool condition, cudaError_t error = cudaErrorInvalidValue) {
  if (!condition) throw error;
}

// Initialises the driver, which a forked child of this process can then not use.
void initialise();
cudaError_t remember_error(cudaError_t error);

// The body of a function of the runtime.
template <class Body>
cudaError_t runtime_call(Body body) {
  try {
    initialise();
    body();
    return cudaSuccess;
  } catch (cudaError_t error) {
    return error == cudaErrorNotReady ? error : remember_error(error);
  }
}

// A kernel failed after its launch. As on a GPU, every later wait or query fails.
void fault(const std::string& cause);
void require_no_fault();

int physical_device_count();
int device_count();
// Differs from `device` under CUDA_VISIBLE_DEVICES.
int physical_index(int device);
void require_device(int device);

int current_device();
// Opens the current device's context, as nearly every call of the runtime does, and returns the device.
int open_context();
void set_device(int device);
bool has_context(int device);
bool thread_has_context();

cudaStream_t create_stream(int priority);
Stream& default_stream(int device);
bool is_default(cudaStream_t handle);
Stream& stream_of(cudaStream_t handle);
void drain_device(int device);

}  // namespace stand_in
