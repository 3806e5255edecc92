// The runtime's functions about memory. A device's memory is the host's, with a note of whose it is.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <optional>

#include "capture.h"
#include "context.h"

using namespace stand_in;

namespace {

struct Block {
  size_t bytes;
  cudaMemoryType type;
  int device;
};

auto& mutex = *new std::mutex;
auto& blocks = *new std::map<const char*, Block>;
size_t bytes_in_use[kMostDevices];

void add_block(const void* start, size_t bytes, cudaMemoryType type) {
  const int device = open_context();
  std::lock_guard lock(mutex);
  blocks[static_cast<const char*>(start)] = {bytes, type, device};
  if (type == cudaMemoryTypeDevice) bytes_in_use[device] += bytes;
}

Block remove_block(const void* start, cudaMemoryType type) {
  std::lock_guard lock(mutex);
  const auto found = blocks.find(static_cast<const char*>(start));
  require(found != blocks.end() && found->second.type == type);
  const Block block = blocks.extract(found).mapped();
  if (type == cudaMemoryTypeDevice) bytes_in_use[block.device] -= block.bytes;
  return block;
}

// Nothing for pageable memory of the host.
std::optional<Block> block_around(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  std::lock_guard lock(mutex);
  auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) return std::nullopt;
  const auto& [start, block] = *--next;
  return address < start + block.bytes ? std::optional(block) : std::nullopt;
}

size_t free_bytes() {
  std::lock_guard lock(mutex);
  return kDeviceBytes - bytes_in_use[open_context()];
}

void* allocate(size_t bytes, cudaMemoryType type) {
  forbid_by_capture_mode();
  if (!bytes) return nullptr;
  require(type == cudaMemoryTypeHost || bytes <= free_bytes(), cudaErrorMemoryAllocation);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, cudaErrorMemoryAllocation);
  add_block(start, bytes, type);
  return start;
}

// Freeing waits for the device, so it hangs behind a kernel that is stuck.
void release(void* start, cudaMemoryType type) {
  forbid_by_capture_mode();
  if (!start) {
    open_context();
    return;
  }
  const Block block = remove_block(start, type);
  for (int device = 0; device < device_count(); ++device) {
    if (device == block.device || type == cudaMemoryTypeHost) drain_device(device);
  }
  munmap(start, block.bytes);
}

// With pageable memory, the host's side of a copy is over when the call returns.
void copy(void* to, const void* from, size_t bytes, Stream& stream) {
  if (!bytes) return;
  const Job job = [=] { std::memmove(to, from, bytes); };
  if (capture_id(stream) || (block_around(to) && block_around(from))) {
    // A long copy never runs on the caller's thread, so it can keep an idle stream busy.
    issue(stream, [=](Stream& target) { bytes < (1 << 20) ? target.submit(job) : target.enqueue(job); });
  } else if (!block_around(to)) {
    stream.submit(job);
    stream.end().wait();
  } else if (!stream.run_if_idle(job)) {
    stream.enqueue([to, staged = std::string(static_cast<const char*>(from), bytes)] {
      std::memcpy(to, staged.data(), staged.size());
    });
  }
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return runtime_call([&] { *pointer = allocate(bytes, cudaMemoryTypeDevice); });
}

cudaError_t cudaFree(void* pointer) {
  return runtime_call([&] { release(pointer, cudaMemoryTypeDevice); });
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return runtime_call([&] { *pointer = allocate(bytes, cudaMemoryTypeHost); });
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes, cudaHostAllocDefault); }

cudaError_t cudaFreeHost(void* pointer) {
  return runtime_call([&] { release(pointer, cudaMemoryTypeHost); });
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  return runtime_call([&] {
    require(!block_around(pointer), cudaErrorHostMemoryAlreadyRegistered);
    add_block(pointer, bytes, cudaMemoryTypeHost);
  });
}

cudaError_t cudaHostUnregister(void* pointer) {
  return runtime_call([&] { remove_block(pointer, cudaMemoryTypeHost); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime_call([&] {
    *free = free_bytes();
    *total = kDeviceBytes;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return runtime_call([&] {
    *attributes = {};
    attributes->device = cudaInvalidDeviceId;
    if (const auto block = block_around(pointer)) {
      attributes->type = block->type;
      attributes->device = block->device;
      attributes->devicePointer = const_cast<void*>(pointer);
      if (block->type == cudaMemoryTypeHost) attributes->hostPointer = attributes->devicePointer;
    }
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return runtime_call([&] { copy(to, from, bytes, stream_of(stream)); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return error || kind == cudaMemcpyDeviceToDevice ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t stream) {
  return runtime_call([&] { issue_job(stream_of(stream), [=] { std::memset(start, value, bytes); }); });
}

cudaError_t cudaMemset(void* start, int value, size_t bytes) { return cudaMemsetAsync(start, value, bytes, nullptr); }
