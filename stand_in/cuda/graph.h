// Captured work, and its replay.
#pragma once

#include <memory>
#include <set>

#include "stream.h"

namespace stand_in {

// Puts work on a stream: at once, or at each replay if it was captured.
using Command = std::function<void(Stream&)>;
// Indices of nodes.
using Nodes = std::set<size_t>;

struct Graph {
  struct Node {
    Command command;
    size_t branch;  // One for each stream that took part in the capture.
    Nodes after;    // All earlier than this one.
  };

  // Branches run side by side, so a dependency that was not captured is missing here too.
  void replay(Stream& stream) const;
  bool all_lead_to(Nodes last) const;

  std::vector<Node> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

}  // namespace stand_in
