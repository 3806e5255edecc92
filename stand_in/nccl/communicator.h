// One rank's communicator, and the handles by which the program knows it.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "../cuda/stream.h"
#include "arithmetic.h"
#include "errors.h"
#include "wire.h"

namespace stand_in {

class Communicator;
using CommunicatorPointer = std::shared_ptr<Communicator>;

// Kernels and groups keep the object after its handle has been freed, so a late use is reported and does not crash.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  static CommunicatorPointer create(int device, bool blocking);
  // Throws for a handle that is null, freed or unknown.
  static CommunicatorPointer of(ncclComm_t handle, const char* function);
  ncclComm_t handle() const { return reinterpret_cast<ncclComm_t>(id); }
  void free_handle();
  void require_handle(const char* function) const { of(handle(), function); }

  Communicator(intptr_t id, int device, bool blocking) : id(id), device(device), blocking(blocking) {}

  // These block the host until the peers make the same call.
  void join(const std::string& name, int own_rank, int ranks);
  std::vector<Note> gather(Note own);
  // For what has not been connected yet. A route is a peer, and what this rank wants of it.
  using Route = std::pair<int, Note::Topic>;
  void connect(const std::set<Route>& routes);

  // Releases its kernels and its calls, with the communicator that one of them may be making.
  void interrupt();
  void adopt(const CommunicatorPointer& child);

  // Throws what a call on this communicator would return at once.
  void require_ready() const;

  // Runs after the communicator's earlier kernels, on whatever stream. One that fails stays stuck until an abort.
  void launch(Stream& stream, const Job& kernel);
  // Held by each graph with a kernel of this communicator.
  std::shared_ptr<void> graph_reference();
  void wait_for_kernels();
  void wait_for_graphs();

  // Calls that are at work on this communicator, in the program's threads or, if it does not block, in others.
  void enter();
  void leave();
  int calls_inside();
  void wait_until_left();

  const intptr_t id;
  const int device;
  const bool blocking;
  std::string name;
  std::atomic<int> rank = -1, size = 0, splits = 0;
  Wire wire;
  // Of the last call that did not block, and of the kernels.
  std::atomic<ncclResult_t> call_result = ncclSuccess, kernel_result = ncclSuccess;
  std::atomic<bool> finalized = false, revoked = false;

  std::mutex tables_mutex;
  std::map<int, Reduction> reductions;
  std::map<void*, void*> registrations;  // From handle to buffer.

 private:
  void on_host(const Job& waits_for_peers);
  void run_kernel(const Job& kernel);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<Route> connected_;
  Position last_kernel_;
  std::weak_ptr<Communicator> child_being_made_;
  int calls_ = 0, graphs_ = 0;
};

}  // namespace stand_in
