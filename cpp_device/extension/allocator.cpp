// A caching allocator with the rule of torch's for CUDA. A freed block goes to the next tensor of the stream that it
// was allocated on, at once, even if kernels that use it are queued. Only record_stream makes it wait for another.
#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <mutex>

#include "extension/extension.h"

namespace demo {
namespace {

constexpr size_t kGranule = 512;
// Blocks are never split, so without a limit tensors of many sizes would use up the host's memory.
constexpr size_t kMostCachedBytes = 256 << 20;

struct Block {
  void* memory;
  size_t bytes;
  Stream* home;
  std::vector<Stream*> other_streams = {};
  std::vector<Event> last_uses = {};  // On those streams, once it is free.
};

class CachingAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    int device = current_device();
    open_device(device);
    Block* block = bytes ? take((bytes + kGranule - 1) / kGranule * kGranule, current_stream(device)) : nullptr;
    return {block ? block->memory : nullptr, block, &give_back, c10::Device(kDeviceType, device)};
  }

  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    auto* block = memory.cast_context<Block>(&give_back);
    if (!block || stream_of(stream) == block->home) return;  // Null for memory from elsewhere, as from a library.
    std::lock_guard lock(mutex_);
    if (!std::ranges::count(block->other_streams, stream_of(stream))) block->other_streams.push_back(stream_of(stream));
  }

  void emptyCache(c10::MempoolId_t) override {
    std::lock_guard lock(mutex_);
    shrink_to(0);
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    launch(current_stream(current_device()), [=] { std::memcpy(target, source, bytes); });
  }

  bool initialized() override { return true; }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = allocated_[device];
    stats.reserved_bytes[0] = reserved_[device];
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    allocated_[device].reset_accumulated();
    reserved_[device].reset_accumulated();
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    allocated_[device].reset_peak();
    reserved_[device].reset_peak();
  }

 private:
  Block* take(size_t bytes, Stream* home) {
    std::lock_guard lock(mutex_);
    Block* block = take_cached(bytes, home);
    if (!block) {
      void* memory = demo::allocate(bytes);
      TORCH_CHECK_WITH(OutOfMemoryError, memory, "the demo device cannot allocate ", bytes, " bytes");
      block = new Block{memory, bytes, home};
      reserved_[device_of(home)].increase(bytes);
    }
    allocated_[device_of(home)].increase(bytes);
    return block;
  }

  // The one that was freed last, which is the likeliest to be still in use.
  Block* take_cached(size_t bytes, Stream* home) {
    auto& blocks = cached_[{bytes, home}];
    auto is_unused = [](Block* block) { return std::ranges::all_of(block->last_uses, is_reached); };
    auto found = std::ranges::find_if(blocks, is_unused);
    if (found == blocks.end()) return nullptr;
    Block* block = *found;
    blocks.erase(found);
    cached_bytes_ -= bytes;
    block->other_streams.clear();
    block->last_uses.clear();
    return block;
  }

  static void give_back(void* context) {
    if (!context || in_bad_fork()) return;
    auto& self = static_cast<CachingAllocator&>(device_allocator());
    auto* block = static_cast<Block*>(context);
    std::lock_guard lock(self.mutex_);
    for (Stream* stream : block->other_streams) block->last_uses.push_back(record(stream));
    if (is_stressed() && std::ranges::all_of(block->last_uses, is_reached)) {
      launch(block->home, [memory = block->memory, bytes = block->bytes] { std::memset(memory, 0x77, bytes); });
    }
    self.allocated_[device_of(block->home)].decrease(block->bytes);
    self.cached_[{block->bytes, block->home}].push_front(block);
    self.cached_bytes_ += block->bytes;
    self.shrink_to(kMostCachedBytes);
  }

  // The largest blocks go first.
  void shrink_to(size_t bytes) {
    while (cached_bytes_ > bytes) {
      auto largest = cached_.extract(std::prev(cached_.end()));
      for (Block* block : largest.mapped()) {
        cached_bytes_ -= block->bytes;
        reserved_[device_of(block->home)].decrease(block->bytes);
        block->other_streams.push_back(block->home);
        free_after(block->memory, block->other_streams);
        delete block;
      }
    }
  }

  std::mutex mutex_;
  std::map<std::pair<size_t, Stream*>, std::list<Block*>> cached_;
  size_t cached_bytes_ = 0;
  std::map<int, c10::CachingAllocator::Stat> allocated_, reserved_;
};

}  // namespace

c10::DeviceAllocator& device_allocator() {
  static auto* allocator = new CachingAllocator;  // Never destroyed, since tensors are freed during the exit.
  return *allocator;
}

}  // namespace demo
