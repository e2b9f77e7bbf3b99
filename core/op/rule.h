// An op's sharding rule: which dimensions of its operands are the same index.
#pragma once

#include <vector>

#include "core/graph/ir.h"

namespace shardwright::internal {

// A matmul is `m k, k n -> m n`, as in einsum or Shardy's op sharding rules. To shard an index
// shards every dimension that has it. An output that lacks a sharded index, as the matmul's lacks
// k, is a partial result over the mesh axes that shard it, to be reduced by `combiner`.
struct Rule {
  struct Index {
    int64_t extent = 1;
    bool shardable = true;
  };
  // For each dimension, the indices whose product it is, outermost first.
  using Dims = std::vector<std::vector<int>>;

  int add(int64_t extent, bool shardable = true) {
    indices.push_back({extent, shardable});
    return static_cast<int>(indices.size()) - 1;
  }

  std::vector<Index> indices;  // Those of a body come first, under their own numbers.
  std::vector<Dims> inputs;
  std::vector<Dims> outputs;
  Combiner combiner = Combiner::kSum;
};

// A node's rule comes from its body, from what its op states, or from its composition.
Rule rule_of(const Ir& ir, const Node& node);

struct Decomposed;
// The rule of a composition that runs as one kernel on each shard. An index can be sharded only if
// no part reduces it, or reads its position or across it.
Rule rule_of_whole(const Decomposed& decomposed, size_t inputs);

}  // namespace shardwright::internal
