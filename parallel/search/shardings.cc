#include "parallel/search/shardings.h"

#include <algorithm>

#include "core/graph/marks.h"
#include "parallel/layout/factors.h"
#include "parallel/search/eliminate.h"
#include "parallel/sharding/strategies.h"

namespace shardwright::internal {
namespace {

// In seconds. It is far above any real cost, but finite, so that every graph has an answer.
constexpr double kImpossible = 1e6;

using ShardingOptions = std::vector<std::vector<AxisSharding>>;  // For each part.

// Of options that cost the same, the first wins.
ShardingOptions options_along(const SearchGraph& graph, Axis axis, const Constraints& constraints) {
  ShardingOptions all;
  for (const Part& part : graph.parts) {
    std::vector<AxisSharding>& options = all.emplace_back();
    if (const auto marked = constraints.find(part.node); marked != constraints.end()) {
      options = {sharding_along(marked->second, axis)};
      continue;
    }
    if (part.batch.index >= 0) options.push_back(part.batch);
    options.emplace_back();
    std::ranges::remove_copy(part.options, std::back_inserter(options), part.batch);
  }
  return all;
}

// The estimated seconds of one micro-batch, with its share of what happens once a step.
double part_seconds(const Estimator& estimator, const Part& part, const AxisShardings& shardings,
                    const ShardingCandidate& candidate, bool is_sharded) {
  const PartCost cost = estimator.cost(part, shardings, candidate);
  if (!cost.possible && is_sharded) return kImpossible;
  double seconds = cost.compute.both() + cost.communication.both();
  for (const WeightShare& weight : cost.weights) {
    const WeightCost own = estimator.cost(weight, {}, candidate.micro_batches);
    const double hidden = estimator.timing().rates().overlap * cost.compute.backward;
    seconds += std::max(own.beside.both() - hidden, 0.0) +
               (own.step_communication + own.step_compute) / candidate.micro_batches;
  }
  return seconds * part.copies;
}

// Gives the candidate the fastest of `options` along its axis `a`, and says whether that is exact.
bool settle_axis(const Estimator& estimator, size_t a, const ShardingOptions& options,
                 ShardingCandidate& candidate) {
  const SearchGraph& graph = estimator.search_graph();
  const auto with = [&](int part, AxisSharding sharding) {
    AxisShardings shardings = candidate.shardings[part];
    shardings[a] = sharding;
    return shardings;
  };
  const AxisChoice best = cheapest_shardings(
      graph, options,
      [&](int p, AxisSharding sharding) {
        return part_seconds(estimator, graph.parts[p], with(p, sharding), candidate,
                            sharding.index >= 0);
      },
      [&](const Edge& edge, AxisSharding from, AxisSharding to) {
        const EdgeCost cost =
            estimator.cost(edge, with(edge.from, from), with(edge.to, to), candidate);
        return edge.copies *
               (cost.communication.both() - cost.hidden * estimator.timing().rates().overlap / 2);
      });
  for (size_t p = 0; p < options.size(); ++p) candidate.shardings[p][a] = best.shardings[p];
  return best.exact;
}

ShardingCandidate unsharded_candidate(const SearchGraph& graph, const Mesh& mesh,
                                      int micro_batches) {
  return {mesh, micro_batches, std::vector(graph.parts.size(), AxisShardings(mesh.size()))};
}

}  // namespace

Constraints constraints_of(const SearchGraph& graph, int stage_ranks) {
  Constraints constraints;
  for (int n = 0; n < std::ssize(graph.ir->nodes); ++n) {
    const Node& node = graph.ir->nodes[n];
    if (!node.marks || node.marks->in_strategy.empty()) continue;
    const int part = graph.part_of[n];
    if (part >= 0 && graph.parts[part].node != n) continue;
    constraints[n] = sharding_of_strategy(*graph.ir, node, rule_of(*graph.ir, node),
                                          node.marks->in_strategy, stage_ranks);
  }
  return constraints;
}

AxisSharding sharding_along(const NodeSharding& sharding, Axis axis) {
  for (int index = 0; index < std::ssize(sharding); ++index) {
    int64_t outer = 1;
    for (const Factor& factor : sharding[index]) {
      if (subtract(factor.axes, {axis})) return {index, outer};
      outer *= factor.size;
    }
  }
  return {};
}

AxisChoice cheapest_shardings(
    const SearchGraph& graph, const ShardingOptions& options,
    const std::function<double(int, AxisSharding)>& part_cost,
    const std::function<double(const Edge&, AxisSharding, AxisSharding)>& edge_cost) {
  std::vector<int> sizes;
  std::vector<CostTable> tables;
  for (int p = 0; p < std::ssize(options); ++p) {
    sizes.push_back(static_cast<int>(options[p].size()));
    if (sizes[p] == 1) continue;
    CostTable& table = tables.emplace_back(CostTable{{p}});
    for (AxisSharding sharding : options[p]) table.costs.push_back(part_cost(p, sharding));
  }
  for (const Edge& edge : graph.edges) {
    if (sizes[edge.from] * sizes[edge.to] == 1) continue;
    // A part may read its own copy in the block before, and the table then has one variable.
    const auto [low, high] = std::minmax(edge.from, edge.to);
    CostTable& table =
        tables.emplace_back(CostTable{low == high ? std::vector{low} : std::vector{low, high}});
    for (AxisSharding first : options[low]) {
      if (low == high) {
        table.costs.push_back(edge_cost(edge, first, first));
        continue;
      }
      for (AxisSharding second : options[high]) {
        table.costs.push_back(low == edge.from ? edge_cost(edge, first, second)
                                               : edge_cost(edge, second, first));
      }
    }
  }
  const Minimum best = minimise(sizes, std::move(tables));
  AxisChoice choice{.exact = best.exact};
  for (size_t p = 0; p < options.size(); ++p)
    choice.shardings.push_back(options[p][best.choices[p]]);
  return choice;
}

ShardingCandidate choose_shardings(const Estimator& estimator, const Mesh& mesh, int micro_batches,
                                   const Constraints& constraints, bool& exact) {
  const SearchGraph& graph = estimator.search_graph();
  ShardingCandidate candidate = unsharded_candidate(graph, mesh, micro_batches);
  for (size_t a = 0; a < mesh.size(); ++a)
    exact &= settle_axis(estimator, a, options_along(graph, mesh[a].axis, constraints), candidate);
  return candidate;
}

std::vector<ShardingCandidate> all_shardings(const Estimator& estimator, const Mesh& mesh,
                                             int micro_batches, const Constraints& constraints,
                                             size_t most) {
  const SearchGraph& graph = estimator.search_graph();
  std::vector<ShardingCandidate> all = {unsharded_candidate(graph, mesh, micro_batches)};
  for (size_t a = 0; a < mesh.size(); ++a) {
    const ShardingOptions options = options_along(graph, mesh[a].axis, constraints);
    size_t count = all.size();
    for (size_t p = 0; p < options.size(); ++p) {
      if (graph.parts[p].kind != Part::Kind::kView && (count *= options[p].size()) > most)
        return {};
    }
    // The digits of `number` pick an earlier candidate and an option for each part. Each view then
    // takes the option that suits its neighbours best.
    std::vector<ShardingCandidate> more;
    for (size_t number = 0; number < count; ++number) {
      ShardingOptions chosen = options;
      size_t rest = number / all.size();
      for (size_t p = 0; p < options.size(); ++p) {
        if (graph.parts[p].kind == Part::Kind::kView) continue;
        chosen[p] = {options[p][rest % options[p].size()]};
        rest /= options[p].size();
      }
      settle_axis(estimator, a, chosen, more.emplace_back(all[number % all.size()]));
    }
    all = std::move(more);
  }
  return all;
}

}  // namespace shardwright::internal
