// The size of a step's batch, as a graph's inputs state it.
#pragma once

#include <string>
#include <utility>

#include "core/graph/ir.h"

namespace shardwright::internal {

// The dimension of that input which counts samples, or -1 if it has none.
int64_t batch_dim_of(const Ir& graph, const std::string& name);

// The samples in a step of the graph, and the tokens in each. Each is 1 where it has none.
std::pair<int64_t, int64_t> batch_and_seq(const Ir& graph);

}  // namespace shardwright::internal
