#include "communicator.h"

#include <cstdlib>

#include "../cuda/context.h"
#include "../cuda/journal.h"

namespace stand_in {
namespace {

using std::chrono::milliseconds;

auto& handles_mutex = *new std::mutex;
auto& alive = *new std::map<intptr_t, CommunicatorPointer>;
intptr_t created = 0;  // A handle is a serial number, and is never given out again.
std::atomic<milliseconds> connect_delay{};

// How long NCCL redials a peer that refuses connections: a minute, unless the variables say otherwise.
milliseconds redialling_time() {
  const long attempts = setting("NCCL_SOCKET_RETRY_CNT", 34);
  return milliseconds(setting("NCCL_SOCKET_RETRY_SLEEP_MSEC", 100) * attempts * (attempts + 1) / 2);
}

NcclError loss_of(PeerGone gone) {
  return {ncclRemoteError, "Connection closed by remote peer (rank " + std::to_string(gone.peer) + ")"};
}

int64_t host_identity() {
  const char* chosen = std::getenv("NCCL_HOSTID");
  return std::hash<std::string>()(chosen ? chosen : "");
}

void refuse_shared_devices(const std::vector<Note>& identities) {
  if (NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 0) && setting("NCCL_MULTI_RANK_GPU_ENABLE", 0)) return;
  std::map<std::pair<int64_t, int64_t>, size_t> users;
  for (size_t rank = 0; rank < identities.size(); ++rank) {
    const auto [user, is_first] = users.insert({{identities[rank].first, identities[rank].second}, rank});
    check(is_first, ncclInvalidUsage,
          "Duplicate GPU detected : rank " + std::to_string(user->second) + " and rank " + std::to_string(rank) +
              " both on CUDA device " + std::to_string(identities[rank].second));
  }
}

Note::Topic answer_to(Note::Topic topic) {
  if (topic == Note::kConnectCollectives) return topic;
  return topic == Note::kConnectSend ? Note::kConnectReceive : Note::kConnectSend;
}

}  // namespace

CommunicatorPointer Communicator::create(int device, bool blocking) {
  std::lock_guard lock(handles_mutex);
  auto communicator = std::make_shared<Communicator>(++created, device, blocking);
  return alive[communicator->id] = communicator;
}

CommunicatorPointer Communicator::of(ncclComm_t handle, const char* function) {
  const auto id = reinterpret_cast<intptr_t>(handle);
  std::lock_guard lock(handles_mutex);
  if (const auto found = alive.find(id); found != alive.end()) return found->second;
  check(handle, ncclInvalidArgument, std::string(function) + " : comm argument is NULL");
  const std::string text = std::string(function) + " on communicator " + std::to_string(id) +
                           (id > 0 && id <= created ? ", which has been freed" : ", which never existed");
  record_violation(text);
  throw NcclError{ncclInvalidArgument, text};
}

void Communicator::free_handle() {
  std::lock_guard lock(handles_mutex);
  alive.erase(id);
}

void Communicator::on_host(const Job& waits_for_peers) {
  try {
    try {
      waits_for_peers();
    } catch (PeerGone gone) {
      wire.sleep(redialling_time());
      throw loss_of(gone);
    }
  } catch (Interrupted) {
    throw NcclError{ncclInternalError, "the communicator was aborted while it waited for its peers"};
  }
}

void Communicator::join(const std::string& own_name, int own_rank, int ranks) {
  name = own_name, rank = own_rank, size = ranks;
  on_host([&] {
    wire.sleep(connect_delay);
    wire.connect(name, rank, size);
  });
  refuse_shared_devices(gather({Note::kIdentity, host_identity(), physical_index(device)}));
}

std::vector<Note> Communicator::gather(Note own) {
  std::vector<Note> notes;
  on_host([&] {
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) wire.post(peer, own);
    }
    for (int peer = 0; peer < size; ++peer) notes.push_back(peer == rank ? own : wire.take(peer, own.topic));
  });
  return notes;
}

void Communicator::connect(const std::set<Route>& routes) {
  std::vector<Route> fresh;
  {
    std::lock_guard lock(mutex_);
    for (const Route& route : routes) {
      if (connected_.insert(route).second) fresh.push_back(route);
    }
  }
  if (fresh.empty()) return;
  on_host([&] {
    wire.sleep(connect_delay);
    for (const auto& [peer, topic] : fresh) wire.post(peer, {topic});
    for (const auto& [peer, topic] : fresh) wire.take(peer, answer_to(topic));
  });
}

void Communicator::interrupt() {
  std::lock_guard lock(mutex_);
  wire.interrupt();
  if (const auto child = child_being_made_.lock()) child->wire.interrupt();
}

void Communicator::adopt(const CommunicatorPointer& child) {
  std::lock_guard lock(mutex_);
  child_being_made_ = child;
}

void Communicator::require_ready() const {
  if (wire.interrupted()) return;
  check(call_result != ncclInProgress, ncclInvalidArgument,
        "Attempt to use communicator before the previous operation returned ncclSuccess");
  for (ncclResult_t result : {call_result.load(), kernel_result.load()}) {
    if (result != ncclSuccess) throw NcclError{result, ncclGetLastError(nullptr)};
  }
}

void Communicator::launch(Stream& stream, const Job& kernel) {
  std::lock_guard lock(mutex_);
  stream.enqueue([self = shared_from_this(), previous = last_kernel_, kernel] {
    previous.wait();
    self->run_kernel(kernel);
  });
  last_kernel_ = stream.end();
}

void Communicator::run_kernel(const Job& kernel) {
  try {
    const ncclResult_t result = nccl_call([&] {
      try {
        kernel();
      } catch (PeerGone gone) {
        if (!setting("C10DPLUG_STAND_IN_SILENT_PEERS", 0)) throw loss_of(gone);
        wire.sleep_until_interrupted();
      }
    });
    if (result == ncclSuccess) return;
    kernel_result = result;
    wire.sleep_until_interrupted();
  } catch (Interrupted) {
    // An aborted kernel just ends, and its stream goes on with whatever is in the buffers.
  }
}

std::shared_ptr<void> Communicator::graph_reference() {
  std::lock_guard lock(mutex_);
  ++graphs_;
  return {nullptr, [self = shared_from_this()](void*) {
            std::lock_guard lock(self->mutex_);
            --self->graphs_;
            self->changed_.notify_all();
          }};
}

void Communicator::wait_for_kernels() {
  std::unique_lock lock(mutex_);
  const Position last = last_kernel_;
  lock.unlock();
  last.wait();
}

void Communicator::wait_for_graphs() {
  std::unique_lock lock(mutex_);
  const auto none_left = [this] { return !graphs_; };
  if (changed_.wait_for(lock, std::chrono::seconds(5), none_left)) return;
  say("as in NCCL, communicator " + std::to_string(id) + " cannot end until the graphs that captured it are destroyed");
  changed_.wait(lock, none_left);
}

void Communicator::enter() {
  std::lock_guard lock(mutex_);
  if (calls_++ && blocking) record_violation("two threads use communicator " + std::to_string(id) + " at once");
}

void Communicator::leave() {
  std::lock_guard lock(mutex_);
  --calls_;
  changed_.notify_all();
}

int Communicator::calls_inside() {
  std::lock_guard lock(mutex_);
  return calls_;
}

void Communicator::wait_until_left() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !calls_; });
}

}  // namespace stand_in

extern "C" int stand_in_communicators_alive() {
  std::lock_guard lock(stand_in::handles_mutex);
  return stand_in::alive.size();
}

extern "C" int stand_in_calls_in_progress() {
  std::lock_guard lock(stand_in::handles_mutex);
  int calls = 0;
  for (const auto& [id, communicator] : stand_in::alive) calls += communicator->calls_inside();
  return calls;
}

extern "C" void stand_in_set_connect_delay(int milliseconds) {
  stand_in::connect_delay = std::chrono::milliseconds(milliseconds);
}
