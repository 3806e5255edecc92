// Which devices there are, and which of them this process has opened.
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>

#include "runtime/runtime.h"

namespace demo {
namespace {

thread_local int selected = 0;
std::atomic<unsigned> opened = 0;  // A bit for each device.
bool forked_after_opening = false;

[[gnu::constructor]] void watch_forks() {
  pthread_atfork(nullptr, nullptr, [] { forked_after_opening = opened != 0; });
}

void check_index(int device) {
  if (device < 0 || device >= device_count()) {
    throw std::out_of_range("there is no demo:" + std::to_string(device) + "; DEMO_DEVICES is " +
                            std::to_string(device_count()));
  }
}

}  // namespace

int device_count() {
  // Read on each call until a device is open, because a launcher may import this before it sets a rank's variables.
  static std::atomic<int> count = 0;
  if (!opened) {
    const char* text = std::getenv("DEMO_DEVICES");
    count = text ? std::min(std::max(std::atoi(text), 0), kMaxDevices) : 8;
  }
  return count;
}

int current_device() { return selected; }

void select_device(int device) {
  if (device != selected) check_index(device);
  selected = device;
}

void open_device(int device) {
  if (forked_after_opening) throw std::runtime_error("a forked child cannot use the demo device; use 'spawn'");
  if (is_open(device)) return;
  check_index(device);
  opened |= 1u << device;
}

bool is_open(int device) { return device >= 0 && device < kMaxDevices && (opened & 1u << device); }

bool in_bad_fork() { return forked_after_opening; }

bool is_stressed() {
  static const char* const text = std::getenv("DEMO_STRESS");
  return text && text == std::string_view("1");
}

void* allocate(size_t bytes) {
  void* memory = nullptr;
  return posix_memalign(&memory, 512, bytes) == 0 ? memory : nullptr;
}

void free_after(void* memory, const std::vector<Stream*>& streams) {
  std::shared_ptr<void> owner(memory, std::free);
  for (Stream* stream : streams) {
    if (!is_reached(record(stream))) launch(stream, [owner] {});
  }
}

}  // namespace demo
