// The kernels of the collectives. Each rank sends straight to those that need its data, and reduces in rank order.
#pragma once

#include "communicator.h"

namespace stand_in {

constexpr int kEveryRank = -1;

struct Collective {
  std::string purpose;
  char* input;
  char* output;
  size_t count, bytes;  // Of one rank's part.
  int root;
  Reduction reduction;
};

// To the root, or to every rank.
void reduce(Communicator& communicator, const Collective& call);
void reduce_scatter(Communicator& communicator, const Collective& call);
void all_gather(Communicator& communicator, const Collective& call);
void broadcast(Communicator& communicator, const Collective& call);

}  // namespace stand_in
