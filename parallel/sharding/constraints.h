// Turns `shard` marks into fixed cuts.
#pragma once

#include <string>
#include <vector>

#include "core/passes/rewriter.h"
#include "parallel/layout/node_sharding.h"

namespace shardwright::internal {

struct Constrained {
  Rewritten graph;
  std::vector<NodeSharding> constraints;  // What Node::pin numbers.
  std::vector<std::string> warnings;
};

// A marked primitive is pinned. A marked composite gets a pinned Identity before each input, which
// its parts will follow, and an out_strategy one after each output, with the attribute "out".
Constrained constrain_marks(Ir ir, int stage_ranks);

}  // namespace shardwright::internal
