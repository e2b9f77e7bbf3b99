// Turns `shard` marks into sharding constraints, which propagation may not change.
#pragma once

#include <string>
#include <vector>

#include "core/passes/rewriter.h"
#include "parallel/layout/node_sharding.h"

namespace shardwright::internal {

struct Constrained {
  Rewritten graph;
  std::vector<NodeSharding> constraints;  // What Node::constraint numbers.
  std::vector<std::string> warnings;
};

// A marked primitive gets a constraint. A marked composite gets a constrained Identity before each
// input, which its parts will follow. An out_strategy becomes a constrained Identity after each
// output, with the attribute "out".
Constrained constrain_marks(Ir ir, int stage_ranks);

}  // namespace shardwright::internal
