// Finds the slow paths that show in the structure of a graph.
#pragma once

#include <vector>

#include "kernels/slow_node.h"
#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// Attention that keeps a dense mask or bias, attention that is spelled out as matmuls and a
// softmax, and matmuls of integers.
std::vector<SlowNode> find_slow_nodes(const SpmdGraph& spmd);

}  // namespace shardwright::internal
