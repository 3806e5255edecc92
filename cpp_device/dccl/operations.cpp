// The collectives and messages of dccl.h. Every rank talks straight to every other.
#include "dccl/arithmetic.h"
#include "dccl/errors.h"
#include "dccl/launching.h"

namespace dccl {
namespace {

constexpr size_t kPieceBytes = 256 << 10;

// `describe` checks the arguments and returns the operation.
dcclResult_t submit(dcclComm_t comm, dcclStream_t stream, auto describe) {
  return status_of([&] {
    require(comm, "comm is NULL");
    enqueue(*comm->communicator, stream, describe(*comm->communicator));
  });
}

int checked_rank(const Communicator& communicator, int rank) {
  require(0 <= rank && rank < communicator.size, "the root or peer is no rank of the communicator");
  return rank;
}

const char* at(const void* base, size_t offset) { return static_cast<const char*>(base) + offset; }
char* at(void* base, size_t offset) { return static_cast<char*>(base) + offset; }

// A collective that only moves bytes. `with` returns the send to a peer and the receive from it, which may be empty.
Operation movement(Place function, Communicator& communicator, auto with) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < communicator.size; ++peer) {
    auto [send, receive] = with(peer);
    transfers.insert(transfers.end(), {send, receive});
  }
  return {function, [&communicator, transfers] { communicator.collectives.exchange(transfers); }};
}

struct Reduction {
  const void* input;
  void* output;
  size_t count;
  dcclDataType_t type;
  dcclRedOp_t op;
  std::optional<int> root = std::nullopt;
  bool scatters = false;  // Whether the input has a block for each rank.
};

// In pieces, so that the scratch memory stays small.
void reduce(Communicator& communicator, const Reduction& call) {
  size_t width = size_of(call.type), total = call.count * width;
  auto gets_result = [&](int rank) { return call.root.value_or(rank) == rank; };
  std::vector<char> blocks(std::min(total, kPieceBytes) * communicator.size);
  for (size_t done = 0; done < total; done += kPieceBytes) {
    size_t bytes = std::min(total - done, kPieceBytes);
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < communicator.size; ++peer) {
      const char* piece = at(call.input, done + (call.scatters ? peer * total : 0));
      if (gets_result(peer)) transfers.push_back(Transfer::to(peer, piece, bytes));
      if (gets_result(communicator.rank)) transfers.push_back(Transfer::from(peer, &blocks[peer * bytes], bytes));
    }
    communicator.collectives.exchange(transfers);
    if (gets_result(communicator.rank)) {
      reduce_blocks(at(call.output, done), blocks.data(), bytes / width, communicator.size, call.type, call.op);
    }
  }
}

dcclResult_t submit_reduction(Place function, Reduction call, dcclComm_t comm, dcclStream_t stream) {
  return submit(comm, stream, [&](Communicator& communicator) {
    require(dcclSum <= call.op && call.op <= dcclAvg, "there is no such reduction");
    if (call.root) checked_rank(communicator, *call.root);
    Place place = place_of_reduction(function, call.count * size_of(call.type), call.type);
    return Operation{place, [&communicator, call] { reduce(communicator, call); }};
  });
}

}  // namespace
}  // namespace dccl

using namespace dccl;

dcclResult_t dcclAllReduce(const void* input, void* output, size_t count, dcclDataType_t type, dcclRedOp_t op,
                           dcclComm_t comm, dcclStream_t stream) {
  return submit_reduction("AllReduce", {input, output, count, type, op}, comm, stream);
}

dcclResult_t dcclReduce(const void* input, void* output, size_t count, dcclDataType_t type, dcclRedOp_t op, int root,
                        dcclComm_t comm, dcclStream_t stream) {
  return submit_reduction("Reduce", {input, output, count, type, op, root}, comm, stream);
}

dcclResult_t dcclReduceScatter(const void* input, void* output, size_t count, dcclDataType_t type, dcclRedOp_t op,
                               dcclComm_t comm, dcclStream_t stream) {
  return submit_reduction("ReduceScatter", {input, output, count, type, op, std::nullopt, true}, comm, stream);
}

dcclResult_t dcclBroadcast(const void* input, void* output, size_t count, dcclDataType_t type, int root,
                           dcclComm_t comm, dcclStream_t stream) {
  return submit(comm, stream, [&](Communicator& communicator) {
    size_t bytes = count * size_of(type);
    bool is_root = checked_rank(communicator, root) == communicator.rank;
    return movement("Broadcast", communicator, [&](int peer) {
      return std::pair(Transfer::to(peer, input, is_root ? bytes : 0),
                       Transfer::from(peer, output, peer == root ? bytes : 0));
    });
  });
}

dcclResult_t dcclAllGather(const void* input, void* output, size_t count, dcclDataType_t type, dcclComm_t comm,
                           dcclStream_t stream) {
  return submit(comm, stream, [&](Communicator& communicator) {
    size_t bytes = count * size_of(type);
    return movement("AllGather", communicator, [&](int peer) {
      return std::pair(Transfer::to(peer, input, bytes), Transfer::from(peer, at(output, peer * bytes), bytes));
    });
  });
}

dcclResult_t dcclAllToAllv(const void* input, const size_t* input_counts, const size_t* input_offsets, void* output,
                           const size_t* output_counts, const size_t* output_offsets, dcclDataType_t type,
                           dcclComm_t comm, dcclStream_t stream) {
  return submit(comm, stream, [&](Communicator& communicator) {
    require(input_counts && input_offsets && output_counts && output_offsets, "an array is NULL");
    size_t width = size_of(type);
    return movement("AllToAllv", communicator, [&](int peer) {
      return std::pair(Transfer::to(peer, at(input, input_offsets[peer] * width), input_counts[peer] * width),
                       Transfer::from(peer, at(output, output_offsets[peer] * width), output_counts[peer] * width));
    });
  });
}

dcclResult_t dcclSend(const void* input, size_t count, dcclDataType_t type, int peer, dcclComm_t comm,
                      dcclStream_t stream) {
  return submit(comm, stream, [&](Communicator& communicator) {
    return Operation{"Send", nullptr, Transfer::to(checked_rank(communicator, peer), input, count * size_of(type))};
  });
}

dcclResult_t dcclRecv(void* output, size_t count, dcclDataType_t type, int peer, dcclComm_t comm, dcclStream_t stream) {
  return submit(comm, stream, [&](Communicator& communicator) {
    return Operation{"Recv", nullptr, Transfer::from(checked_rank(communicator, peer), output, count * size_of(type))};
  });
}
