// Chooses how each part of a sketch is cut.
#pragma once

#include "parallel/layout/node_sharding.h"
#include "parallel/search/costs.h"

namespace shardwright::internal {

// The cuts that the user's `shard` marks fix, by node of the sketch.
using Constraints = std::map<int, NodeSharding>;

// Throws a PlanError if a strategy does not suit so many ranks.
Constraints constraints_of(const SearchGraph& search_graph, int stage_ranks);

// Whether the part has a weight for each of several batches, as experts do.
bool has_experts(const Part& part);

// Settles one axis after another. Each gets the cuts that are fastest by estimate, given its duty
// and the axes before it; `exact` is cleared if the graph is too entangled to be sure of that.
ShardingCandidate choose_shardings(const Estimator& estimator, const Mesh& mesh, int micro_batches,
                                   const Constraints& constraints, bool& exact);

// Every way to cut the parts that are not views, or none if there are more than `most`.
std::vector<ShardingCandidate> all_shardings(const Estimator& estimator, const Mesh& mesh,
                                             int micro_batches, const Constraints& constraints,
                                             size_t most);

}  // namespace shardwright::internal
