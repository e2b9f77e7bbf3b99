// From the strategy that a user wrote in `shard` to a node's sharding. Each mistake is a PlanError
// that says what would work.
#pragma once

#include <vector>

#include "core/graph/strategy.h"
#include "parallel/layout/node_sharding.h"

namespace shardwright::internal {

// The sharding of a marked node whose operands lie as `strategy` says, on a stage of `ranks` ranks.
NodeSharding sharding_of_strategy(const Ir& ir, const Node& node, const Rule& rule,
                                  const Strategy& strategy, int ranks);

// The layout that `strategy` asks of each output of a node that has `sharding`. A strategy of
// counts keeps the axes that already shard the output, and adds those over which it is partial
// first.
std::vector<TensorLayout> layouts_of_out_strategy(const Ir& ir, const Node& node, const Rule& rule,
                                                  const NodeSharding& sharding,
                                                  const Strategy& strategy, int ranks);

}  // namespace shardwright::internal
