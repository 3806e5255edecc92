#include "collectives.h"

#include <cstring>

namespace stand_in {
namespace {

void reduce_parts(Communicator& communicator, const Collective& call, bool scatters) {
  const int rank = communicator.rank, size = communicator.size;
  const size_t own_parts = scatters ? size : 1, stride = scatters ? call.bytes : 0;
  std::vector<char> own(call.input, call.input + own_parts * call.bytes);
  call.reduction.prepare(own.data(), own_parts * call.count);

  const bool receives = call.root == kEveryRank || call.root == rank;
  std::vector<std::vector<char>> received(size);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    if (call.root == kEveryRank || call.root == peer) {
      transfers.push_back({peer, true, &own[peer * stride], call.bytes, call.purpose});
    }
    if (receives) {
      received[peer].resize(call.bytes);
      transfers.push_back({peer, false, received[peer].data(), call.bytes, call.purpose});
    }
  }
  communicator.wire.exchange(kCollectives, transfers);
  if (!receives) return;

  const auto part = [&](int peer) { return peer == rank ? &own[rank * stride] : received[peer].data(); };
  for (int peer = 1; peer < size; ++peer) call.reduction.combine(part(0), part(peer), call.count);
  call.reduction.finish(part(0), call.count);
  std::memcpy(call.output, part(0), call.bytes);
}

}  // namespace

void reduce(Communicator& communicator, const Collective& call) { reduce_parts(communicator, call, false); }

void reduce_scatter(Communicator& communicator, const Collective& call) { reduce_parts(communicator, call, true); }

void all_gather(Communicator& communicator, const Collective& call) {
  char* own = call.output + communicator.rank * call.bytes;
  std::memmove(own, call.input, call.bytes);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < communicator.size; ++peer) {
    if (peer == communicator.rank) continue;
    transfers.push_back({peer, true, own, call.bytes, call.purpose});
    transfers.push_back({peer, false, call.output + peer * call.bytes, call.bytes, call.purpose});
  }
  communicator.wire.exchange(kCollectives, transfers);
}

void broadcast(Communicator& communicator, const Collective& call) {
  std::vector<Transfer> transfers;
  if (communicator.rank == call.root) {
    std::memmove(call.output, call.input, call.bytes);
    for (int peer = 0; peer < communicator.size; ++peer) {
      if (peer != call.root) transfers.push_back({peer, true, call.output, call.bytes, call.purpose});
    }
  } else {
    transfers.push_back({call.root, false, call.output, call.bytes, call.purpose});
  }
  communicator.wire.exchange(kCollectives, transfers);
}

}  // namespace stand_in
