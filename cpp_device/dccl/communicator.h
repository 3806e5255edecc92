// A communicator: its connections, the order of its kernels, and how it fails and ends.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "dccl/dccl.h"
#include "dccl/faults.h"
#include "dccl/mesh.h"
#include "runtime/runtime.h"

namespace dccl {

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(const std::string& name, int rank, int size, int device);

  // Null for a rank without a color.
  std::shared_ptr<Communicator> split(int color, int key);
  // The kernel runs after this communicator's earlier ones, whichever streams those are on.
  void launch(demo::Stream* stream, demo::Kernel kernel);
  dcclResult_t async_error() const { return error_; }
  // Waits until every kernel has run, or one has failed.
  void drain();
  void abort();

  const int rank, size, device;
  const bool is_dry = std::getenv("DCCL_DRY_RUN") && std::getenv("DCCL_DRY_RUN") == std::string_view("1");
  const SeededFault fault{"DCCL_FAULT", {"no_wait", "wrong_event"}};
  // A small send ends before it is received, so its bytes must not be in the way of a later collective's.
  Mesh collectives, messages;

 private:
  // Between the hosts, without waiting for the device.
  template <class T>
  std::vector<T> gather_on_host(const T& own);
  void run(const demo::Kernel& kernel);

  Mesh bootstrap_;
  std::mutex mutex_;
  std::condition_variable changed_;
  demo::Event last_kernel_;
  size_t unfinished_ = 0;
  bool is_running_ = false, is_aborted_ = false;
  std::atomic<dcclResult_t> error_ = dcclSuccess;
};

// For a new communicator.
std::string random_name();

}  // namespace dccl

// Queued kernels share the communicator, so they may outlive the handle.
struct dcclComm {
  std::shared_ptr<dccl::Communicator> communicator;
};
