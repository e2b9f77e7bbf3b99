#include "parallel/explain/waste.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

constexpr double kNearlyAll = 0.9;
constexpr size_t kMostRunsShown = 8;

// A forward node that computes something, and a rough count of its operations.
struct Work {
  const Node* node = nullptr;
  const NodeSharding* sharding = nullptr;
  double amount = 0;
};

double amount_of(const Ir& ir, const Node& node) {
  double amount = 1;
  if (node.body && !node.op->is(kLookup)) {
    for (const int64_t extent : node.body->extents) amount *= static_cast<double>(extent);
    return amount;
  }
  // A look-up reads only the rows that it returns. Attention and convolutions read a whole row of
  // their first input for each element.
  const Shape& first = ir.type(node.inputs[0]).shape;
  if (!node.body && !first.empty()) amount = static_cast<double>(first.back());
  return amount * static_cast<double>(element_count(ir.type(node.outputs[0]).shape));
}

// The forward work of each pipeline rank. Data parallelism always repeats what is computed from
// weights alone, so that counts only in a graph that has no inputs.
std::vector<std::vector<Work>> work_of_pipeline_ranks(const Ir& ir, const Assignment& assignment,
                                                      int pipeline_ranks) {
  const auto is_fed = [&](const Node& node) {
    return is_input(node) && !ir.type(node.outputs[0]).shape.empty();
  };
  std::vector<bool> counts(ir.nodes.size(), std::ranges::none_of(ir.nodes, is_fed));
  std::vector<std::vector<Work>> work(pipeline_ranks);
  for (size_t n = 0; n < ir.nodes.size(); ++n) {
    const Node& node = ir.nodes[n];
    if (node.origin.role != Role::kForward) continue;
    counts[n] = counts[n] || is_fed(node) ||
                std::ranges::any_of(node.inputs, [&](int v) { return counts[ir.values[v].node]; });
    if (counts[n] && !node.inputs.empty() && !is_free(ir, node))
      work[node.origin.stage % pipeline_ranks].push_back(
          {&node, &assignment[n].sharding, amount_of(ir, node)});
  }
  return work;
}

double total_of(const std::vector<Work>& all) {
  double total = 0;
  for (const Work& work : all) total += work.amount;
  return total;
}

// The largest of the nodes that `is_wasted` picks, if they are nearly all of the work.
template <typename Test>
const Work* largest_if_nearly_all(const std::vector<Work>& all, const Test& is_wasted) {
  double wasted = 0;
  const Work* largest = nullptr;
  for (const Work& work : all) {
    if (!is_wasted(work)) continue;
    wasted += work.amount;
    if (largest == nullptr || work.amount > largest->amount) largest = &work;
  }
  return wasted > 0 && wasted >= kNearlyAll * total_of(all) ? largest : nullptr;
}

int64_t ranks_dividing(const Work& work) {
  return block_count(device_axes(axes_of(*work.sharding)));
}

// The factors that have fewer elements than shards.
DimLayout short_factors(const Work& work) {
  DimLayout found;
  for (const DimLayout& index : *work.sharding) {
    for (const Factor& factor : index) {
      if (!factor.axes.empty() && factor.size < block_count(factor.axes)) found.push_back(factor);
    }
  }
  return found;
}

bool is_always_empty(const DimLayout& factors, int rank, int micro_batches) {
  const int count = has_micro_batch_axis(sharded_axes(factors)) ? micro_batches : 1;
  for (int micro_batch = 0; micro_batch < count; ++micro_batch) {
    if (local_extent(factors, {rank, micro_batch}) > 0) return false;
  }
  return true;
}

// The idle ranks of one stage, numbered within it. Most nodes are sharded alike, so each distinct
// sharding is tried once for each rank.
std::vector<int> idle_ranks(const std::vector<Work>& all, int ranks, int micro_batches) {
  std::vector<std::pair<DimLayout, double>> kinds;
  for (const Work& work : all) {
    const DimLayout factors = short_factors(work);
    if (factors.empty()) continue;
    auto kind = std::ranges::find(kinds, factors, &std::pair<DimLayout, double>::first);
    if (kind == kinds.end()) kind = kinds.emplace(kind, factors, 0);
    kind->second += work.amount;
  }
  const double total = total_of(all);
  std::vector<int> idle;
  for (int rank = 0; rank < ranks && !kinds.empty(); ++rank) {
    double missed = 0;
    for (const auto& [factors, amount] : kinds)
      missed += is_always_empty(factors, rank, micro_batches) ? amount : 0;
    if (missed > 0 && missed >= kNearlyAll * total) idle.push_back(rank);
  }
  return idle;
}

// "1, 3 to 5", from ascending numbers.
std::string as_runs(const std::vector<int>& numbers) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    if (runs.size() == kMostRunsShown) return fmt::format("{}, ...", fmt::join(runs, ", "));
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(numbers[first])
                                 : fmt::format("{} to {}", numbers[first], numbers[last]));
  }
  return fmt::format("{}", fmt::join(runs, ", "));
}

std::string describe_idle(const std::vector<int>& idle, int ranks,
                          const std::vector<Work>& stage_work) {
  const Work& largest = *std::ranges::max_element(stage_work, {}, [](const Work& work) {
    return short_factors(work).empty() ? 0 : work.amount;
  });
  const Factor factor = short_factors(largest)[0];
  return fmt::format(
      "{} of the {} ranks are idle (rank {}), because their shards are empty: {} shards a "
      "dimension "
      "of {} into {} parts. Use a larger batch, or fewer devices or micro-batches.",
      idle.size(), ranks, as_runs(idle), describe(largest.node->origin), factor.size,
      block_count(factor.axes));
}

}  // namespace

std::vector<std::string> describe_waste(const Ir& ir, const Assignment& assignment,
                                        int pipeline_ranks, int stage_ranks, int micro_batches) {
  if (stage_ranks == 1 && micro_batches == 1) return {};
  const std::vector<std::vector<Work>> work =
      work_of_pipeline_ranks(ir, assignment, pipeline_ranks);
  std::vector<int> idle;
  std::vector<int> repeating;
  std::vector<Work> everything;
  const Work* repeated = nullptr;
  for (int pipeline_rank = 0; pipeline_rank < pipeline_ranks; ++pipeline_rank) {
    everything.insert(everything.end(), work[pipeline_rank].begin(), work[pipeline_rank].end());
    for (const int rank : idle_ranks(work[pipeline_rank], stage_ranks, micro_batches))
      idle.push_back(pipeline_rank * stage_ranks + rank);
    const Work* largest = largest_if_nearly_all(
        work[pipeline_rank], [&](const Work& one) { return ranks_dividing(one) < stage_ranks; });
    if (largest == nullptr) continue;
    if (repeated == nullptr) repeated = largest;
    for (int rank = 0; rank < stage_ranks; ++rank)
      repeating.push_back(pipeline_rank * stage_ranks + rank);
  }

  std::vector<std::string> warnings;
  if (!idle.empty())
    warnings.push_back(
        describe_idle(idle, pipeline_ranks * stage_ranks, work[idle[0] / stage_ranks]));
  if (repeated != nullptr) {
    warnings.push_back(fmt::format(
        "ranks {} repeat each other's work, all or nearly all of it: {} is computed {} times over. "
        "Fewer devices would do as well, unless an input's batch_dim or a shard mark divides it.",
        as_runs(repeating), describe(repeated->node->origin),
        stage_ranks / ranks_dividing(*repeated)));
  }
  const Work* whole = largest_if_nearly_all(
      everything, [](const Work& one) { return !has_micro_batch_axis(axes_of(*one.sharding)); });
  if (micro_batches > 1 && whole != nullptr) {
    warnings.push_back(fmt::format(
        "the {} micro-batches divide little or none of the work: {} runs once, for the whole batch",
        micro_batches, describe(whole->node->origin)));
  }
  return warnings;
}

}  // namespace shardwright::internal
