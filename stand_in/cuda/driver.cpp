// The few functions of libcuda and NVML that torch calls.
#include <cuda.h>
#include <dlfcn.h>

#include "context.h"
#include "journal.h"

using namespace stand_in;

namespace {

// The driver and the runtime number their errors alike.
template <class Body>
CUresult driver_call(Body body) {
  try {
    initialise();
    body();
    return CUDA_SUCCESS;
  } catch (cudaError_t error) {
    return static_cast<CUresult>(error);
  }
}

CUresult unmodelled() {
  say("a function of the driver was called that is not modelled");
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(&default_stream(device)); }

}  // namespace

CUresult cuInit(unsigned) {
  return driver_call([] {});
}

CUresult cuDriverGetVersion(int* version) { return static_cast<CUresult>(cudaDriverGetVersion(version)); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NOT_SUPPORTED ? "not modelled by the stand-in" : "error in the stand-in's driver";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return driver_call([&] {
    require_device(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute != CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED) {
    return static_cast<CUresult>(cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device));
  }
  return driver_call([&] {
    require_device(device);
    *value = setting("C10DPLUG_STAND_IN_MULTICAST", 0);
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return driver_call([&] {
    require_device(device);
    *flags = 0;
    *active = has_context(device);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_call([&] { *context = thread_has_context() ? context_of(current_device()) : nullptr; });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  auto exchanged = static_cast<cudaStreamCaptureMode>(*mode);
  const cudaError_t error = cudaThreadExchangeStreamCaptureMode(&exchanged);
  *mode = static_cast<CUstreamCaptureMode>(exchanged);
  return static_cast<CUresult>(error);
}

// torch asks for the driver's log around its calls. This driver prints instead.
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle* handle) {
  if (handle) *handle = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }

// torch looks up all that it might ever call, and insists on finding it.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(unmodelled);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// No wheel of torch has nvml.h. Counting devices this way does not initialise the driver.
extern "C" {

constexpr int kNvmlSuccess = 0, kNvmlNotSupported = 3;

int nvmlInit() { return kNvmlSuccess; }
int nvmlInit_v2() { return kNvmlSuccess; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = physical_device_count();
  return kNvmlSuccess;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
  *device = nullptr;
  return kNvmlSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return kNvmlSuccess;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }
int nvmlDeviceGetGpuFabricInfoV() { return kNvmlNotSupported; }
}
