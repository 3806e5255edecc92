#include "dccl/communicator.h"

#include <random>
#include <set>

#include "dccl/errors.h"

namespace dccl {

std::string random_name() {
  std::random_device source;
  std::string name = "dccl";
  for (int i = 0; i < 4; ++i) name.append("-").append(std::to_string(source()));
  return name;
}

template <class T>
std::vector<T> Communicator::gather_on_host(const T& own) {
  std::vector<T> all(size);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < size; ++peer) {
    transfers.push_back(Transfer::to(peer, &own, sizeof own));
    transfers.push_back(Transfer::from(peer, &all[peer], sizeof own));
  }
  bootstrap_.exchange(transfers);
  return all;
}

Communicator::Communicator(const std::string& name, int rank, int size, int device)
    : rank(rank),
      size(size),
      device(device),
      collectives(name + "/collectives", rank, size),
      messages(name + "/messages", rank, size),
      bootstrap_(name + "/bootstrap", rank, size) {
  demo::open_device(device);
  std::set<int> taken;
  const char* sharing = std::getenv("DCCL_SHARE_DEVICE");
  for (int each : gather_on_host(device)) {
    if (!taken.insert(each).second && !(sharing && sharing == std::string_view("1"))) {
      throw Error(dcclInvalidUsage, "several ranks use demo:" + std::to_string(each) + " without DCCL_SHARE_DEVICE=1");
    }
  }
}

std::shared_ptr<Communicator> Communicator::split(int color, int key) {
  struct Wish {
    int color, key, rank;
    dcclUniqueId id;  // That of a child's first rank is used.
  } own{color, key, rank, {}};
  random_name().copy(own.id.internal, sizeof own.id.internal - 1);
  std::vector<Wish> members = gather_on_host(own);
  if (color == DCCL_SPLIT_NOCOLOR) return nullptr;
  std::erase_if(members, [&](const Wish& wish) { return wish.color != color; });
  std::ranges::stable_sort(members, {}, &Wish::key);
  int new_rank = std::ranges::find(members, rank, &Wish::rank) - members.begin();
  return std::make_shared<Communicator>(members[0].id.internal, new_rank, members.size(), device);
}

void Communicator::launch(demo::Stream* stream, demo::Kernel kernel) {
  std::lock_guard lock(mutex_);
  demo::wait_event(stream, last_kernel_);
  demo::launch(stream, [self = shared_from_this(), kernel = std::move(kernel)] { self->run(kernel); });
  last_kernel_ = demo::record(stream);
  ++unfinished_;
}

void Communicator::run(const demo::Kernel& kernel) {
  std::unique_lock lock(mutex_);
  if (!is_aborted_) {
    is_running_ = true;
    lock.unlock();
    dcclResult_t status = status_of(kernel);
    lock.lock();
    is_running_ = false;
    error_ = status;
  }
  --unfinished_;
  changed_.notify_all();
  // If a failed kernel ended, those behind it would compute with what it left.
  changed_.wait(lock, [this] { return error_ == dcclSuccess || is_aborted_; });
}

void Communicator::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return unfinished_ == 0 || error_ != dcclSuccess; });
}

void Communicator::abort() {
  std::unique_lock lock(mutex_);
  is_aborted_ = true;
  for (Mesh* mesh : {&collectives, &messages, &bootstrap_}) mesh->disconnect();
  changed_.notify_all();
  changed_.wait(lock, [this] { return !is_running_; });
}

}  // namespace dccl
