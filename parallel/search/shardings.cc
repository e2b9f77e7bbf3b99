#include "parallel/search/shardings.h"

#include <algorithm>

#include "core/graph/marks.h"
#include "parallel/layout/factors.h"
#include "parallel/search/eliminate.h"
#include "parallel/sharding/strategies.h"

namespace shardwright::internal {
namespace {

// Seconds. Far above any real cost, so that a graph that allows nothing better still has an answer.
constexpr double kAgainstRole = 1e3;
constexpr double kImpossible = 1e6;
// A weight this much smaller than the largest product's is not worth cutting for its size.
constexpr double kSmallWeight = 64;

AxisSharding constrained_sharding(const NodeSharding& sharding, Axis axis) {
  for (int index = 0; index < std::ssize(sharding); ++index) {
    int64_t outer = 1;
    for (const Factor& factor : sharding[index]) {
      if (subtract(factor.axes, {axis})) return {index, outer};
      outer *= factor.size;
    }
  }
  return {};
}

bool shards_weight(const Part& part, AxisSharding axis_sharding) {
  return part.weight >= 0 && has_index(part.rule().inputs[part.weight], axis_sharding.index);
}

bool is_along_samples(const Part& part, AxisSharding axis_sharding) {
  return axis_sharding.index >= 0 && std::ranges::count(part.along_samples, axis_sharding) > 0;
}

std::vector<AxisSharding> options_of(const Part& part, const MeshAxis& axis,
                                     const Constraints& constraints) {
  if (const auto constraint = constraints.find(part.node); constraint != constraints.end())
    return {constrained_sharding(constraint->second, axis.axis)};
  if (axis.role == AxisRole::kBatch) return {part.batch};
  if (axis.role == AxisRole::kExperts && part.is_heavy())
    return {has_experts(part) ? AxisSharding{part.matmul.batch[0]} : part.batch};
  // The first of equal choices wins.
  std::vector<AxisSharding> options;
  const bool may_shard_batch =
      axis.role == AxisRole::kExperts || axis.role == AxisRole::kAnything ||
      (axis.role == AxisRole::kWeightsAndSamples && !part.is_heavy() && part.along_samples.empty());
  if (may_shard_batch && part.batch.index >= 0) options.push_back(part.batch);
  options.emplace_back();
  for (AxisSharding axis_sharding : part.options) {
    // An axis with a duty leaves the rows of a norm or a softmax whole.
    const bool splits_rows = axis.role != AxisRole::kAnything && part.kind == Part::Kind::kLoops &&
                             part.outputs[0].elements >= part.inputs[0].elements &&
                             part.profile_op->inner[axis_sharding.index].collectives > 0;
    const bool barred = axis_sharding == part.batch || splits_rows ||
                        (axis.role == AxisRole::kSamples && shards_weight(part, axis_sharding)) ||
                        (axis.role == AxisRole::kWeights && is_along_samples(part, axis_sharding) &&
                         !shards_weight(part, axis_sharding));
    if (!barred) options.push_back(axis_sharding);
  }
  return options;
}

class Chooser {
 public:
  Chooser(const Estimator& estimator, ShardingCandidate& candidate_sharding)
      : estimator_(estimator),
        search_graph_(estimator.search_graph()),
        candidate_sharding_(candidate_sharding) {
    for (const Part& part : search_graph_.parts) {
      if (part.kind == Part::Kind::kMatmul && part.weight >= 0)
        largest_weight_ = std::max(largest_weight_, part.inputs[part.weight].elements);
    }
  }

  // `options` are each part's, for axis `a`.
  bool settle(size_t a, const std::vector<std::vector<AxisSharding>>& options) {
    std::vector<int> sizes;
    std::vector<CostTable> tables;
    for (int p = 0; p < std::ssize(options); ++p) {
      sizes.push_back(static_cast<int>(options[p].size()));
      if (sizes[p] == 1) continue;
      CostTable& table = tables.emplace_back(CostTable{{p}});
      for (AxisSharding axis_sharding : options[p])
        table.costs.push_back(cost_of(p, a, axis_sharding));
    }
    for (const Edge& edge : search_graph_.edges) {
      if (sizes[edge.from] * sizes[edge.to] > 1) tables.push_back(table_of(edge, a, options));
    }
    const Minimum best = minimise(sizes, std::move(tables));
    for (size_t p = 0; p < options.size(); ++p)
      candidate_sharding_.shardings[p][a] = options[p][best.choices[p]];
    return best.exact;
  }

 private:
  AxisShardings with(int part, size_t a, AxisSharding axis_sharding) const {
    AxisShardings shardings = candidate_sharding_.shardings[part];
    shardings[a] = axis_sharding;
    return shardings;
  }

  double cost_of(int p, size_t a, AxisSharding axis_sharding) const {
    const Part& part = search_graph_.parts[p];
    const PartCost cost = estimator_.cost(part, with(p, a, axis_sharding), candidate_sharding_);
    if (!cost.possible && axis_sharding.index >= 0) return kImpossible;
    double seconds = cost.compute.both() + cost.communication.both();
    for (const WeightShare& weight : cost.weights) {
      const WeightCost own = estimator_.cost(weight, {}, candidate_sharding_.micro_batches);
      const double hidden = estimator_.timing().rates().overlap * cost.compute.backward;
      seconds += std::max(own.beside.both() - hidden, 0.0) +
                 (own.step_communication + own.step_compute) / candidate_sharding_.micro_batches;
    }
    const AxisRole role = candidate_sharding_.mesh[a].role;
    const bool has_large_weight =
        part.weight >= 0 && part.inputs[part.weight].elements * kSmallWeight >= largest_weight_;
    if ((role == AxisRole::kWeights || role == AxisRole::kWeightsAndSamples) && has_large_weight &&
        !shards_weight(part, axis_sharding))
      seconds += kAgainstRole;
    // These two axes are also there to make what is kept smaller.
    if ((role == AxisRole::kSamples || role == AxisRole::kWeightsAndSamples) &&
        axis_sharding.index < 0)
      seconds += 4 *
                 estimator_.timing().collective(TransferKind::kAllGather, cost.transient,
                                                {candidate_sharding_.mesh[a].axis}) *
                 (part.is_heavy() || cost.saved[0] > 0 ? 1 : 0);
    return seconds * part.copies;
  }

  CostTable table_of(const Edge& edge, size_t a,
                     const std::vector<std::vector<AxisSharding>>& options) const {
    const auto cost = [&](AxisSharding from, AxisSharding to) {
      const EdgeCost cost = estimator_.cost(edge, with(edge.from, a, from), with(edge.to, a, to),
                                            candidate_sharding_);
      return edge.copies *
             (cost.communication.both() - cost.hidden * estimator_.timing().rates().overlap / 2);
    };
    const auto [low, high] = std::minmax(edge.from, edge.to);
    CostTable table{low == high ? std::vector{low} : std::vector{low, high}};
    for (AxisSharding first : options[low]) {
      if (low == high) {
        table.costs.push_back(cost(first, first));
        continue;
      }
      for (AxisSharding second : options[high])
        table.costs.push_back(low == edge.from ? cost(first, second) : cost(second, first));
    }
    return table;
  }

  const Estimator& estimator_;
  const SearchGraph& search_graph_;
  ShardingCandidate& candidate_sharding_;
  double largest_weight_ = 0;
};

std::vector<std::vector<AxisSharding>> options_of(const SearchGraph& search_graph,
                                                  const MeshAxis& axis,
                                                  const Constraints& constraints) {
  std::vector<std::vector<AxisSharding>> options;
  for (const Part& part : search_graph.parts)
    options.push_back(options_of(part, axis, constraints));
  return options;
}

ShardingCandidate unsharded_axis(const SearchGraph& search_graph, const Mesh& mesh,
                                 int micro_batches) {
  return {mesh, micro_batches, std::vector(search_graph.parts.size(), AxisShardings(mesh.size()))};
}

}  // namespace

Constraints constraints_of(const SearchGraph& search_graph, int stage_ranks) {
  Constraints constraints;
  for (int n = 0; n < std::ssize(search_graph.ir->nodes); ++n) {
    const Node& node = search_graph.ir->nodes[n];
    if (!node.marks || node.marks->in_strategy.empty()) continue;
    const int part = search_graph.part_of[n];
    if (part >= 0 && search_graph.parts[part].node != n) continue;
    constraints[n] = sharding_of_strategy(*search_graph.ir, node, rule_of(*search_graph.ir, node),
                                          node.marks->in_strategy, stage_ranks);
  }
  return constraints;
}

bool has_experts(const Part& part) {
  return part.kind == Part::Kind::kMatmul && part.weight >= 0 && !part.matmul.batch.empty() &&
         shards_weight(part, {part.matmul.batch[0]}) && part.matmul.batch[0] != part.batch.index;
}

ShardingCandidate choose_shardings(const Estimator& estimator, const Mesh& mesh, int micro_batches,
                                   const Constraints& constraints, bool& exact) {
  ShardingCandidate candidate_sharding =
      unsharded_axis(estimator.search_graph(), mesh, micro_batches);
  Chooser chooser(estimator, candidate_sharding);
  for (size_t a = 0; a < mesh.size(); ++a)
    exact &= chooser.settle(a, options_of(estimator.search_graph(), mesh[a], constraints));
  return candidate_sharding;
}

std::vector<ShardingCandidate> all_shardings(const Estimator& estimator, const Mesh& mesh,
                                             int micro_batches, const Constraints& constraints,
                                             size_t most) {
  const SearchGraph& search_graph = estimator.search_graph();
  std::vector<ShardingCandidate> all = {unsharded_axis(search_graph, mesh, micro_batches)};
  for (size_t a = 0; a < mesh.size(); ++a) {
    const auto options = options_of(search_graph, mesh[a], constraints);
    size_t count = all.size();
    for (size_t p = 0; p < options.size(); ++p) {
      if (search_graph.parts[p].kind != Part::Kind::kView && (count *= options[p].size()) > most)
        return {};
    }
    std::vector<ShardingCandidate> more;
    for (size_t number = 0; number < count; ++number) {
      ShardingCandidate& candidate_sharding = more.emplace_back(all[number % all.size()]);
      auto chosen = options;
      size_t rest = number / all.size();
      for (size_t p = 0; p < options.size(); ++p) {
        if (search_graph.parts[p].kind == Part::Kind::kView) continue;
        chosen[p] = {options[p][rest % options[p].size()]};
        rest /= options[p].size();
      }
      Chooser(estimator, candidate_sharding).settle(a, chosen);
    }
    all = std::move(more);
  }
  return all;
}

}  // namespace shardwright::internal
