// The transport: a Unix socket between every two ranks.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace dccl {

class Descriptor {
 public:
  Descriptor() = default;
  // Takes the result of the system call that opened it, and throws if that failed.
  explicit Descriptor(int result);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();
  int number() const { return number_; }

 private:
  int number_ = -1;
};

struct Transfer {
  static Transfer to(int peer, const void* data, size_t bytes) {
    return {true, peer, static_cast<char*>(const_cast<void*>(data)), bytes};
  }
  static Transfer from(int peer, void* data, size_t bytes) { return {false, peer, static_cast<char*>(data), bytes}; }

  bool is_send;
  int peer;
  char* data;
  size_t bytes;
};

class Mesh {
 public:
  // Returns when this rank is connected to all others that give the same name.
  Mesh(const std::string& name, int rank, int size);

  // Makes the transfers side by side, and those of one peer and direction in order. Throws when a peer is lost.
  void exchange(const std::vector<Transfer>& transfers);
  // Ends the exchange that is running and all later ones, here and on the peers. Any thread may call it.
  void disconnect();

 private:
  int rank_;
  std::vector<Descriptor> sockets_;
};

}  // namespace dccl
