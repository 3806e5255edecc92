// How operations, alone or in a group, become kernels on the callers' streams.
#pragma once

#include <optional>

#include "dccl/communicator.h"

namespace dccl {

// Either a collective or a message.
struct Operation {
  Place place;
  demo::Kernel collective = nullptr;
  std::optional<Transfer> message = std::nullopt;
};

void enqueue(Communicator& communicator, dcclStream_t stream, Operation operation);

}  // namespace dccl
