// Pinned memory: the only host memory that a copy may use after its call has returned.
#include <algorithm>
#include <map>
#include <mutex>

#include "extension/extension.h"

namespace demo {
namespace {

class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& instance() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    bytes = std::max<size_t>(bytes, 1);
    void* memory = demo::allocate(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, memory, "cannot pin ", bytes, " bytes");
    std::lock_guard lock(mutex_);
    regions_[number(memory)] = {bytes, {}};
    return {memory, memory, &unpin, c10::Device(c10::kCPU)};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  bool contains(const void* address) {
    std::lock_guard lock(mutex_);
    return region_of(address);
  }

  void record_use(const void* address, Stream* stream) {
    std::lock_guard lock(mutex_);
    Region* region = region_of(address);
    if (region && !std::ranges::count(region->streams, stream)) region->streams.push_back(stream);
  }

 private:
  struct Region {
    size_t bytes;
    std::vector<Stream*> streams;
  };

  static uintptr_t number(const void* address) { return reinterpret_cast<uintptr_t>(address); }

  Region* region_of(const void* address) {
    auto found = regions_.lower_bound(number(address));
    return found != regions_.end() && number(address) - found->first < found->second.bytes ? &found->second : nullptr;
  }

  static void unpin(void* memory) {
    if (in_bad_fork()) return;
    std::lock_guard lock(instance().mutex_);
    free_after(memory, instance().regions_.extract(number(memory)).mapped().streams);
  }

  std::mutex mutex_;
  std::map<uintptr_t, Region, std::greater<>> regions_;  // By their starts, downwards.
};

}  // namespace

c10::Allocator& pinned_allocator() { return PinnedAllocator::instance(); }

bool is_pinned(const void* address) { return PinnedAllocator::instance().contains(address); }

void record_pinned_use(const void* address, Stream* stream) { PinnedAllocator::instance().record_use(address, stream); }

}  // namespace demo
