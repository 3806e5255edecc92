// What the library in kernels/ needs of the device.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace stand_in {

// False if the stream has work or is being captured. An exception of the kernel reaches the caller.
bool run_kernel_if_idle(cudaStream_t stream, const std::function<void()>& kernel);

// An exception of the kernel is a fault of the device.
cudaError_t launch_kernel(cudaStream_t stream, std::function<void()> kernel);

// With lazy loading, the first launch of a kernel on a device waits for all the work of that device.
void load_kernel(cudaStream_t stream, const std::string& name);

}  // namespace stand_in
