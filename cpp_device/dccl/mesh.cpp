#include "dccl/mesh.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <thread>

#include "dccl/errors.h"

namespace dccl {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Lane = std::deque<Transfer>;

constexpr auto kTimeToConnect = 5min;

int checked(int result) {
  if (result < 0) throw Error(dcclSystemError, std::strerror(errno));
  return result;
}

Descriptor new_socket() { return Descriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)); }

// In the abstract namespace, so no file is left behind.
struct Address : sockaddr_un {
  Address(const std::string& name, int rank) : sockaddr_un{AF_UNIX, {}} {
    (name + "/" + std::to_string(rank)).copy(sun_path + 1, sizeof sun_path - 1);
  }
  const sockaddr* generic() const { return reinterpret_cast<const sockaddr*>(this); }
};

// Such an address has no permissions.
bool is_same_user(const Descriptor& link) {
  ucred peer;
  socklen_t size = sizeof peer;
  return getsockopt(link.number(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

void check_deadline(Clock::time_point deadline) {
  if (Clock::now() > deadline) throw Error(dcclRemoteError, "not all ranks connected within 5 minutes");
}

void await_readable(const Descriptor& descriptor, Clock::time_point deadline) {
  pollfd wanted{descriptor.number(), POLLIN, 0};
  while (poll(&wanted, 1, 1000) <= 0) check_deadline(deadline);
}

Descriptor dial(const Address& address, Clock::time_point deadline) {
  for (auto pause = 100us;; pause = std::min<std::chrono::microseconds>(2 * pause, 20ms)) {
    Descriptor link = new_socket();
    if (connect(link.number(), address.generic(), sizeof address) == 0 && is_same_user(link)) return link;
    check_deadline(deadline);
    std::this_thread::sleep_for(pause);
  }
}

void copy_to_self(const Lane& sends, const Lane& receives) {
  if (!std::ranges::equal(sends, receives, {}, &Transfer::bytes, &Transfer::bytes)) {
    throw Error(dcclInvalidUsage, "a rank's messages to itself do not match its receives in the same group");
  }
  for (size_t i = 0; i < sends.size(); ++i) std::memmove(receives[i].data, sends[i].data, sends[i].bytes);
}

// Moves what the socket takes without blocking.
void advance(Lane& lane, int link) {
  while (!lane.empty()) {
    Transfer& next = lane.front();
    ssize_t moved = next.is_send ? send(link, next.data, next.bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                                 : recv(link, next.data, next.bytes, MSG_DONTWAIT);
    if (moved < 0 && errno == EAGAIN) return;
    if (moved <= 0) throw Error(dcclRemoteError, "lost the connection to rank " + std::to_string(next.peer));
    next.data += moved;
    next.bytes -= moved;
    if (next.bytes == 0) lane.pop_front();
  }
}

}  // namespace

Descriptor::Descriptor(int result) : number_(checked(result)) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

// Each rank dials the lower ones and says who it is.
Mesh::Mesh(const std::string& name, int rank, int size) : rank_(rank), sockets_(size) {
  auto deadline = Clock::now() + kTimeToConnect;
  Descriptor listener = new_socket();
  checked(bind(listener.number(), Address(name, rank).generic(), sizeof(Address)));
  checked(listen(listener.number(), size));
  for (int peer = 0; peer < rank; ++peer) {
    sockets_[peer] = dial(Address(name, peer), deadline);
    exchange({Transfer::to(peer, &rank, sizeof rank)});
  }
  for (int missing = size - 1 - rank; missing > 0;) {
    await_readable(listener, deadline);
    Descriptor link(accept4(listener.number(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!is_same_user(link)) continue;
    await_readable(link, deadline);
    int peer = -1;
    if (recv(link.number(), &peer, sizeof peer, MSG_DONTWAIT) != sizeof peer) {
      throw Error(dcclRemoteError, "a rank went away while it connected");
    }
    if (peer <= rank || peer >= size || sockets_[peer].number() >= 0) {
      throw Error(dcclInvalidUsage, "the ranks disagree on their numbers or on the size");
    }
    sockets_[peer] = std::move(link);
    --missing;
  }
}

void Mesh::exchange(const std::vector<Transfer>& transfers) {
  std::map<int, Lane> sends, receives;
  for (const Transfer& transfer : transfers) {
    if (transfer.bytes) (transfer.is_send ? sends : receives)[transfer.peer].push_back(transfer);
  }
  copy_to_self(std::exchange(sends[rank_], {}), std::exchange(receives[rank_], {}));
  while (true) {
    std::vector<pollfd> blocked;
    for (auto [lanes, event] : {std::pair(&sends, POLLOUT), std::pair(&receives, POLLIN)}) {
      for (auto& [peer, lane] : *lanes) {
        advance(lane, sockets_[peer].number());
        if (!lane.empty()) blocked.push_back({sockets_[peer].number(), static_cast<short>(event), 0});
      }
    }
    if (blocked.empty()) return;
    poll(blocked.data(), blocked.size(), -1);
  }
}

void Mesh::disconnect() {
  for (const Descriptor& link : sockets_) {
    if (link.number() >= 0) shutdown(link.number(), SHUT_RDWR);
  }
}

}  // namespace dccl
