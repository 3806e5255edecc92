// What the demo device has in place of a driver. Its memory is the host's, and threads run its kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace demo {

constexpr int kMaxDevices = 16;
// Stream 0 of a device is its default one. The others are a pool that is handed out in turns, as torch does for CUDA.
constexpr int kStreamsPerDevice = 33;

int device_count();
int current_device();
// This does not open the device. Allocating or launching does.
void select_device(int device);
void open_device(int device);
bool is_open(int device);
// Threads do not survive a fork, so the child of a process that has opened a device cannot use any.
bool in_bad_fork();
// DEMO_STRESS=1 makes races show: kernels start late at random, and freed memory is overwritten as soon as it may be.
bool is_stressed();

// Kernels of one stream run in order. Nothing but events orders those of different streams.
struct Stream;
using Kernel = std::function<void()>;

Stream* stream_at(int device, int index);
// A stream outside the pool, which no user of torch can get.
Stream* reserved_stream(int device);
int device_of(const Stream* stream);
// A kernel that throws breaks its device for good: every later query or synchronisation raises its error.
void launch(Stream* stream, Kernel kernel);

// A position in a stream. One that was never recorded counts as reached.
struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;
};

Event record(Stream* stream);
// Holds back the kernels that are launched on `stream` from now on.
void wait_event(Stream* stream, Event event);
inline void wait_stream(Stream* stream, Stream* other) { wait_event(stream, record(other)); }
bool is_reached(Event event) noexcept;
bool query(Event event);
void synchronize(Event event);
void synchronize_device(int device);
// How often a thread of the host has synchronised.
long host_waits();

// Null if there is no memory.
void* allocate(size_t bytes);
// Frees memory once these streams have run what they hold now. The host does not wait.
void free_after(void* memory, const std::vector<Stream*>& streams);

}  // namespace demo
