// How a node is sharded, and the layouts that this gives its operands.
#pragma once

#include <vector>

#include "core/op/rule.h"
#include "parallel/layout/layout.h"

namespace shardwright::internal {

// For each index of a node's rule, its factors.
using NodeSharding = std::vector<DimLayout>;

NodeSharding unsharded(const Rule& rule);
AxisList axes_of(const NodeSharding& sharding);

TensorLayout input_layout(const Rule& rule, const NodeSharding& sharding, size_t slot);
// An output is partial over the axes that shard the indices that it lacks.
TensorLayout output_layout(const Rule& rule, const NodeSharding& sharding, size_t slot);

// A view, a constant or a widening cast: made again wherever it is read, instead of being stored.
bool is_free(const Ir& ir, const Node& node);

// Whether its body becomes a generated kernel, and not a library's call.
bool is_generated(const Node& node);

}  // namespace shardwright::internal
