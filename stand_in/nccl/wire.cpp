#include "wire.h"

#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "../cuda/journal.h"
#include "errors.h"

namespace stand_in {
namespace {

// Linux doubles it. A larger send does not end before its receive has begun.
constexpr int kBufferBytes = 96 << 10;

struct Greeting {
  int rank, channel;
};

struct Header {
  uint64_t bytes;
  char purpose[56];
};

struct Address : sockaddr_un {
  Address(const std::string& name, int rank) : sockaddr_un{AF_UNIX, {}} {
    std::snprintf(sun_path + 1, sizeof sun_path - 1, "nccl-stand-in-%zx-%d", std::hash<std::string>()(name), rank);
  }
  const sockaddr* generic() const { return reinterpret_cast<const sockaddr*>(this); }
};

Descriptor new_socket() { return Descriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)); }

// An abstract socket has no permissions.
bool is_of_this_user(int socket) {
  ucred peer;
  socklen_t size = sizeof peer;
  return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == geteuid();
}

Note::Topic abort_on(Channel channel) {
  return channel == kCollectives ? Note::kAbortedCollective : Note::kAbortedMessage;
}

pollfd readiness(int socket, bool outgoing) { return {socket, static_cast<short>(outgoing ? POLLOUT : POLLIN), 0}; }

// Moves what it can without waiting, and says whether `moved` has reached `bytes`.
bool move_some(int socket, int peer, bool outgoing, void* data, size_t bytes, size_t& moved) {
  while (moved < bytes) {
    char* rest = static_cast<char*>(data) + moved;
    const size_t left = bytes - moved;
    const ssize_t count = outgoing ? send(socket, rest, left, MSG_NOSIGNAL) : recv(socket, rest, left, 0);
    if (count < 0 && errno == EAGAIN) return false;
    if (count <= 0) throw PeerGone{peer};
    moved += count;
  }
  return true;
}

class Frame {
 public:
  explicit Frame(const Transfer& transfer) : transfer_(transfer), header_{transfer.bytes, {}} {
    transfer.purpose.copy(header_.purpose, sizeof header_.purpose - 1);
  }

  // True when the frame is whole.
  bool advance(int socket) {
    const auto& [peer, outgoing, data, bytes, purpose] = transfer_;
    if (header_moved_ < sizeof header_) {
      if (!move_some(socket, peer, outgoing, &header_, sizeof header_, header_moved_)) return false;
      if (!outgoing) compare();
    }
    return move_some(socket, peer, outgoing, data, header_.bytes, data_moved_);
  }

 private:
  // NCCL leaves a mismatch undefined. Its socket transport takes a frame that fits, and fails on one that does not.
  void compare() const {
    if (header_.bytes == transfer_.bytes && header_.purpose == transfer_.purpose) return;
    const std::string text = "rank " + std::to_string(transfer_.peer) + " sent " + std::to_string(header_.bytes) +
                             " bytes for " + header_.purpose + ", and this rank expects " +
                             std::to_string(transfer_.bytes) + " for " + transfer_.purpose;
    record_violation("mismatched calls: " + text);
    check(header_.bytes <= transfer_.bytes, ncclInvalidUsage, "message truncated: " + text);
  }

  const Transfer& transfer_;
  Header header_;
  size_t header_moved_ = 0, data_moved_ = 0;
};

}  // namespace

Descriptor::Descriptor(int number) : number_(number) {
  if (number < 0) throw NcclError{ncclSystemError, std::string("cannot open a socket: ") + std::strerror(errno)};
}

Descriptor& Descriptor::operator=(Descriptor&& other) {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

Wire::Wire() : interruption_(eventfd(0, EFD_CLOEXEC)) {}

void Wire::connect(const std::string& name, int rank, int size) {
  peers_.resize(size);
  const Descriptor listener = new_socket();
  const Address own(name, rank);
  check(!bind(listener, own.generic(), sizeof own) && !listen(listener, SOMAXCONN), ncclInvalidUsage,
        "rank " + std::to_string(rank) + " has already checked in");
  const auto keep = [this](Greeting whose, Descriptor socket) {
    setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &kBufferBytes, sizeof kBufferBytes);
    peers_[whose.rank].sockets[whose.channel] = std::move(socket);
  };
  for (int peer = 0; peer < rank; ++peer) {
    for (int channel = 0; channel < kChannels; ++channel) {
      Descriptor socket = dial(name, peer);
      Greeting greeting{rank, channel};
      move_all(socket, peer, true, &greeting, sizeof greeting);
      keep({peer, channel}, std::move(socket));
    }
  }
  for (int missing = (size - 1 - rank) * kChannels; missing;) {
    await({readiness(listener, false)});
    Descriptor socket(accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!is_of_this_user(socket)) continue;
    Greeting greeting;
    move_all(socket, -1, false, &greeting, sizeof greeting);
    check(greeting.rank < size, ncclInvalidUsage, "the ranks disagree on their number");
    keep(greeting, std::move(socket));
    --missing;
  }
}

// Nothing tells when an abstract address comes to exist, so this is the one place that polls.
Descriptor Wire::dial(const std::string& name, int peer) {
  const Address address(name, peer);
  for (int attempt = 0;; ++attempt) {
    Descriptor socket = new_socket();
    if (!::connect(socket, address.generic(), sizeof address) && is_of_this_user(socket)) return socket;
    await({}, std::min(1 + attempt / 8, 20));
  }
}

void Wire::close() {
  interrupt();
  for (const Peer& peer : peers_) {
    const size_t bytes = peer.last_notes.size() * sizeof(Note);
    if (bytes) send(peer.sockets[kNotes], peer.last_notes.data(), bytes, MSG_NOSIGNAL);
    for (const Descriptor& socket : peer.sockets) shutdown(socket, SHUT_RDWR);
  }
}

void Wire::post(int peer, Note note) { move_all(peers_[peer].sockets[kNotes], peer, true, &note, sizeof note); }

Note Wire::take(int peer, Note::Topic topic) {
  std::lock_guard lock(taking_);
  auto& early = peers_[peer].early_notes;
  for (;;) {
    if (const auto found = std::ranges::find(early, topic, &Note::topic); found != early.end()) {
      const Note note = *found;
      early.erase(found);
      return note;
    }
    Note note{};
    move_all(peers_[peer].sockets[kNotes], peer, false, &note, sizeof note);
    early.push_back(note);
  }
}

void Wire::exchange(Channel channel, const std::vector<Transfer>& transfers) {
  try {
    move_frames(channel, transfers);
  } catch (...) {
    std::set<int> partners;
    for (const Transfer& transfer : transfers) partners.insert(transfer.peer);
    for (int peer : partners) peers_[peer].last_notes.push_back({abort_on(channel)});
    throw;
  }
}

void Wire::move_frames(Channel channel, const std::vector<Transfer>& transfers) {
  std::map<std::pair<int, bool>, std::deque<Frame>> queues;
  for (const Transfer& transfer : transfers) queues[{transfer.peer, transfer.outgoing}].emplace_back(transfer);
  if (interrupted_) throw Interrupted{};
  for (;;) {
    std::vector<pollfd> blocked;
    for (auto& [way, frames] : queues) {
      const int socket = peers_[way.first].sockets[channel];
      try {
        while (!frames.empty() && frames.front().advance(socket)) frames.pop_front();
      } catch (PeerGone gone) {
        take(gone.peer, abort_on(channel));  // This throws too, unless the peer has aborted a kernel.
        for (auto& [other, rest] : queues) {
          if (other.first == gone.peer) rest.clear();
        }
      }
      if (!frames.empty()) blocked.push_back(readiness(socket, way.second));
    }
    if (blocked.empty()) return;
    await(std::move(blocked));
  }
}

void Wire::interrupt() {
  interrupted_ = true;
  eventfd_write(interruption_, 1);
}

void Wire::sleep_until_interrupted() {
  pollfd wanted = readiness(interruption_, false);
  while (!interrupted_) poll(&wanted, 1, -1);
}

void Wire::await(std::vector<pollfd> wanted, int milliseconds) {
  wanted.push_back(readiness(interruption_, false));
  while (poll(wanted.data(), wanted.size(), milliseconds) < 0 && errno == EINTR) {
  }
  if (interrupted_) throw Interrupted{};
}

void Wire::move_all(int socket, int peer, bool outgoing, void* data, size_t bytes) {
  for (size_t moved = 0; !move_some(socket, peer, outgoing, data, bytes, moved);) await({readiness(socket, outgoing)});
}

}  // namespace stand_in
