// Chooses the shardings of a search graph's parts along mesh axes that may shard anything. For the
// axes that degrees name, see axis_roles.h.
#pragma once

#include <functional>

#include "parallel/layout/node_sharding.h"
#include "parallel/search/costs.h"

namespace shardwright::internal {

// The shardings that the user's `shard` marks fix, by node of the search graph.
using Constraints = std::map<int, NodeSharding>;

// Throws a PlanError if a strategy does not suit so many ranks.
Constraints constraints_of(const SearchGraph& graph, int stage_ranks);

// What one mesh axis shards in a node's sharding.
AxisSharding sharding_along(const NodeSharding& sharding, Axis axis);

struct AxisChoice {
  std::vector<AxisSharding> shardings;  // For each part.
  bool exact = true;                    // False if the graph is too entangled to be sure.
};

// Picks one of each part's `options`, so that the parts and the edges together cost least.
AxisChoice cheapest_shardings(
    const SearchGraph& graph, const std::vector<std::vector<AxisSharding>>& options,
    const std::function<double(int part, AxisSharding)>& part_cost,
    const std::function<double(const Edge&, AxisSharding from, AxisSharding to)>& edge_cost);

// Settles one axis after another. Each gets the shardings that are fastest by estimate, given the
// axes before it. `exact` is cleared if the graph is too entangled to be sure of that.
ShardingCandidate choose_shardings(const Estimator& estimator, const Mesh& mesh, int micro_batches,
                                   const Constraints& constraints, bool& exact);

// Every way to shard the parts that are not views, or none if there are more than `most`.
std::vector<ShardingCandidate> all_shardings(const Estimator& estimator, const Mesh& mesh,
                                             int micro_batches, const Constraints& constraints,
                                             size_t most);

}  // namespace shardwright::internal
