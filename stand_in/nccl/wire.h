// The sockets between the ranks of one communicator. They are in Linux's abstract namespace, so no file is left.
#pragma once

#include <poll.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace stand_in {

// What ends a wait early.
struct Interrupted {};
struct PeerGone {
  int peer;
};

class Descriptor {
 public:
  Descriptor() = default;
  // Takes what a system call returned, and throws if that is a failure.
  explicit Descriptor(int number);
  Descriptor(Descriptor&& other) : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other);
  ~Descriptor();
  operator int() const { return number_; }

 private:
  int number_ = -1;
};

// Each pair of ranks has a socket for each.
enum Channel { kNotes, kCollectives, kMessages, kChannels };

// What hosts tell each other, where NCCL uses its bootstrap network.
struct Note {
  enum Topic : int64_t {
    kIdentity,
    kSplit,
    kWindow,
    kConnectCollectives,
    kConnectSend,
    kConnectReceive,
    kAbortedCollective,
    kAbortedMessage,
  } topic;
  int64_t first = 0, second = 0;
};

// One frame to or from a peer. Both ends say what they take it for, so that a mismatch is seen.
struct Transfer {
  int peer;
  bool outgoing;
  char* data;
  size_t bytes;
  std::string purpose;
};

class Wire {
 public:
  Wire();

  // Returns when every rank has called it with this name.
  void connect(const std::string& name, int rank, int size);
  // Peers see the end at once, even if a forked child still has the sockets. As in NCCL, where an aborted kernel still
  // signals that its data is ready, each exchange that was cut short lets the peers' own end, with garbage.
  void close();

  void post(int peer, Note note);
  Note take(int peer, Note::Topic topic);

  // All transfers progress together. Those with the same peer and direction keep their order.
  void exchange(Channel channel, const std::vector<Transfer>& transfers);

  // Makes every wait throw Interrupted, now and later.
  void interrupt();
  bool interrupted() const { return interrupted_; }
  void sleep(std::chrono::milliseconds duration) { await({}, duration.count()); }
  void sleep_until_interrupted();

 private:
  struct Peer {
    std::array<Descriptor, kChannels> sockets;
    std::deque<Note> early_notes;
    std::vector<Note> last_notes;
  };

  void await(std::vector<pollfd> wanted, int milliseconds = -1);
  void move_frames(Channel channel, const std::vector<Transfer>& transfers);
  Descriptor dial(const std::string& name, int peer);
  void move_all(int socket, int peer, bool outgoing, void* data, size_t bytes);

  std::deque<Peer> peers_;
  std::mutex taking_;
  Descriptor interruption_;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace stand_in
