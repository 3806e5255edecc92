// Streams and events. A stream borrows a thread while it has kernels, so streams really run side by side.
#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>

#include "runtime/runtime.h"

namespace demo {

struct Stream {
  int device = 0;
  std::mutex mutex;
  std::condition_variable advanced;
  std::deque<Kernel> kernels;
  std::atomic<uint64_t> launched = 0, finished = 0;
};

namespace {

struct Device {
  Stream streams[kStreamsPerDevice + 1];
  std::atomic<const std::string*> error = nullptr;
};

// Never destroyed, here and below: kernels may still run while the process exits.
Device* const devices = [] {
  auto* all = new Device[kMaxDevices];
  for (int device = 0; device < kMaxDevices; ++device) {
    for (Stream& stream : all[device].streams) stream.device = device;
  }
  return all;
}();

std::atomic<long> synchronisations = 0;

void delay_at_random() {
  thread_local std::minstd_rand random(std::random_device{}());
  if (random() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 8000));
}

void run(Kernel kernel, int device) {
  if (is_stressed()) delay_at_random();
  try {
    kernel();
  } catch (const std::exception& error) {
    if (!devices[device].error) devices[device].error = new std::string(error.what());
  }
}

void raise_if_broken(int device) {
  if (const std::string* error = devices[device].error) {
    throw std::runtime_error("a kernel failed on demo:" + std::to_string(device) + ": " + *error);
  }
}

void sleep_until(Event event) {
  std::unique_lock lock(event.stream->mutex);
  event.stream->advanced.wait(lock, [&] { return is_reached(event); });
}

// There are as many threads as streams have ever been busy at once. Idle ones sleep.
class Workers {
 public:
  void serve(Stream* stream) {
    std::lock_guard lock(mutex_);
    ready_.push_back(stream);
    if (ready_.size() > idle_) start_thread();
    woken_.notify_one();
  }

 private:
  void start_thread() {
    sigset_t all, before;  // Signals are for the program's own threads.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread([this] { work(); }).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    ++idle_;
  }

  void work() {
    pthread_setname_np(pthread_self(), "demo-stream");
    while (true) drain(*take());
  }

  Stream* take() {
    std::unique_lock lock(mutex_);
    woken_.wait(lock, [this] { return !ready_.empty(); });
    Stream* stream = ready_.front();
    ready_.pop_front();
    --idle_;
    return stream;
  }

  void drain(Stream& stream) {
    std::unique_lock lock(stream.mutex);
    while (!stream.kernels.empty()) {
      Kernel kernel = std::move(stream.kernels.front());
      stream.kernels.pop_front();
      lock.unlock();
      run(std::move(kernel), stream.device);
      lock.lock();
      if (stream.kernels.empty()) {  // Before anyone sees the end, or the next launch would start a needless thread.
        std::lock_guard counting(mutex_);
        ++idle_;
      }
      ++stream.finished;
      stream.advanced.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable woken_;
  std::deque<Stream*> ready_;
  size_t idle_ = 0;
};

Workers* const workers = new Workers;

}  // namespace

Stream* stream_at(int device, int index) {
  if (device < 0 || device >= kMaxDevices || index < 0 || index >= kStreamsPerDevice) {
    throw std::out_of_range("there is no stream " + std::to_string(index) + " on demo:" + std::to_string(device));
  }
  return &devices[device].streams[index];
}

Stream* reserved_stream(int device) { return &devices[device].streams[kStreamsPerDevice]; }

int device_of(const Stream* stream) { return stream->device; }

void launch(Stream* stream, Kernel kernel) {
  open_device(stream->device);
  std::unique_lock lock(stream->mutex);
  stream->kernels.push_back(std::move(kernel));
  bool was_idle = stream->launched++ == stream->finished;
  lock.unlock();
  if (was_idle) workers->serve(stream);
}

Event record(Stream* stream) { return {stream, stream->launched}; }

void wait_event(Stream* stream, Event event) {
  if (event.stream != stream && !is_reached(event)) launch(stream, [event] { sleep_until(event); });
}

bool is_reached(Event event) noexcept { return !event.stream || event.stream->finished >= event.position; }

bool query(Event event) {
  bool reached = is_reached(event);
  if (event.stream) raise_if_broken(event.stream->device);
  return reached;
}

void synchronize(Event event) {
  if (!event.stream) return;
  open_device(event.stream->device);
  ++synchronisations;
  sleep_until(event);
  raise_if_broken(event.stream->device);
}

void synchronize_device(int device) {
  open_device(device);
  std::vector<Event> ends;
  for (Stream& stream : devices[device].streams) ends.push_back(record(&stream));
  for (Event end : ends) synchronize(end);
}

long host_waits() { return synchronisations; }

}  // namespace demo
