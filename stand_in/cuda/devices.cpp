// The runtime's functions about devices. The device is much like an H100 without peer access.
#include <cstdio>

#include "capture.h"
#include "context.h"

using namespace stand_in;

namespace {

cudaDeviceProp properties_of(int device) {
  require_device(device);
  cudaDeviceProp properties{};
  std::snprintf(properties.name, sizeof properties.name, "Simulated GPU");
  properties.uuid.bytes[15] = properties.pciBusID = physical_index(device) + 1;
  properties.major = 9;
  properties.totalGlobalMem = kDeviceBytes;
  properties.multiProcessorCount = 132;
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = 1024;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.sharedMemPerBlock = 48 << 10;
  properties.unifiedAddressing = 1;
  for (int& threads : properties.maxThreadsDim) threads = 1024;
  for (int& blocks : properties.maxGridSize) blocks = 65535;
  return properties;
}

int attribute_of(int device, cudaDeviceAttr attribute) {
  const cudaDeviceProp properties = properties_of(device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return properties.major;
    case cudaDevAttrMultiProcessorCount: return properties.multiProcessorCount;
    case cudaDevAttrWarpSize: return properties.warpSize;
    case cudaDevAttrPciBusId: return properties.pciBusID;
    case cudaDevAttrClockRate: return kCyclesPerMicrosecond * 1000;
    default: return 0;
  }
}

}  // namespace

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return runtime_call([&] { *count = device_count(); });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime_call([&] { *device = current_device(); });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call([&] { set_device(device); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return runtime_call([&] { *properties = properties_of(device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return runtime_call([&] { *value = attribute_of(device, attribute); });
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  return runtime_call([&] { std::snprintf(text, length, "0000:%02x:00.0", properties_of(device).pciBusID); });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  return runtime_call([&] { *can = 0; });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call([] {
    const int device = open_context();
    forbid_during_capture_on(device);
    drain_device(device);
    require_no_fault();
  });
}
