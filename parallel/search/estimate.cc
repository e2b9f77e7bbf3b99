#include "parallel/search/estimate.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "parallel/optimize/weight_cache.h"

namespace shardwright::internal {
namespace {

// The seconds of communication that compute does not hide. A rank's transfers run one at a time, so
// an `awaited` one also queues behind those that run `beside` the kernels.
double exposed(double compute, double awaited, double beside, double unqueued, double overlap) {
  const double queued =
      awaited + unqueued > 0 ? overlap * std::min((beside - unqueued) / 4, compute) : 0;
  return std::max(awaited + (1 - overlap) * beside + queued, awaited + beside - compute);
}

void add(UnitCost& sum, const UnitCost& unit) {
  for (double UnitCost::*field :
       {&UnitCost::compute, &UnitCost::communication, &UnitCost::weight_gradients,
        &UnitCost::step_compute, &UnitCost::step_communication, &UnitCost::persistent,
        &UnitCost::gradients, &UnitCost::saved, &UnitCost::saved_for_weights,
        &UnitCost::deferred}) {
    sum.*field += unit.*field;
  }
  sum.transient = std::max(sum.transient, unit.transient);
}

// Divides the units among the stages of a pipeline.
class StageSplitter {
 public:
  StageSplitter(const Division& division, const std::vector<UnitCost>& costs,
                const Pipeline& pipeline)
      : units_(division.units),
        costs_(costs),
        pipeline_(pipeline),
        stages_(pipeline.pipeline_ranks * pipeline.virtual_stages) {}

  // Each stage's first unit. It bisects for the least bound on a stage's time that can be met
  // within `limit` bytes, where 0 is no limit.
  std::vector<int> split(double limit) const {
    if (stages_ == 1) return {0};
    double high = 0;
    for (int kind : units_) high += costs_[kind].seconds();
    double low = high / stages_;
    if (limit == 0) {
      double largest = 0;
      for (const UnitCost& cost : costs_) largest = std::max(largest, cost.seconds());
      high = low + largest;
    }
    std::vector<int> best = fill(high * (1 + 1e-9), limit);
    constexpr double kTolerance = 4e-3;
    while (!best.empty() && high - low > kTolerance * low) {
      const double middle = std::sqrt(low * high);
      std::vector<int> starts = fill(middle, limit);
      (starts.empty() ? low : high) = middle;
      if (!starts.empty()) best = std::move(starts);
    }
    return best;
  }

  std::vector<UnitCost> stage_costs(const std::vector<int>& starts) const {
    std::vector<UnitCost> stages(stages_);
    for (int s = 0; s < stages_; ++s) {
      const int end = s + 1 < stages_ ? starts[s + 1] : static_cast<int>(units_.size());
      for (int u = starts[s]; u < end; ++u) add(stages[s], costs_[units_[u]]);
      if (s > 0 && starts[s] < end) stages[s].entering = costs_[units_[starts[s]]].entering;
    }
    return stages;
  }

  // The bytes that a stage saves for the micro-batches that it has in flight.
  double activations(const UnitCost& cost, int stage) const {
    const int pipeline_rank = stage % pipeline_.pipeline_ranks;
    const int pipeline_ranks = pipeline_.pipeline_ranks;
    const int group = pipeline_ranks * pipeline_.virtual_stages;
    const int beats = 2 * (pipeline_.virtual_stages - stage / pipeline_ranks) * pipeline_ranks - 1 -
                      2 * pipeline_rank;
    const auto begun_in = [&](int life) {
      return life / group * pipeline_ranks + std::min(pipeline_ranks, life % group);
    };
    const auto slots = [&](int later) {
      const int count = pipeline_.virtual_stages == 1 ? pipeline_ranks - pipeline_rank + later
                                                      : begun_in(beats + later);
      return pipeline_.schedule == PipelineSchedule::kGPipe
                 ? pipeline_.micro_batches
                 : std::min(count, pipeline_.micro_batches);
    };
    if (!pipeline_.defers()) return cost.saved * slots(0);
    return (cost.saved - cost.saved_for_weights) * slots(0) +
           cost.saved_for_weights * slots(pipeline_rank) +
           cost.deferred * std::min(pipeline_rank + 1, pipeline_.micro_batches);
  }

  // Without micro-batches, gradients take the place of the activations that they were made from.
  double bytes(const UnitCost& pipeline_rank, double saved) const {
    return pipeline_rank.persistent + pipeline_rank.transient +
           (pipeline_.micro_batches > 1 ? pipeline_rank.gradients + saved
                                        : std::max(pipeline_rank.gradients, saved));
  }

 private:
  // Each stage takes as many units as it can, starting from the last stage, which has the fewest
  // micro-batches in flight. The result is empty if they cannot take all.
  std::vector<int> fill(double most_seconds, double limit) const {
    std::vector<int> starts(stages_);
    auto next = static_cast<int>(units_.size());
    for (int s = stages_; s-- > 0;) {
      const int end = next;
      UnitCost sum;
      for (double seconds = 0; next > s; --next) {
        const UnitCost& unit = costs_[units_[next - 1]];
        if ((seconds += unit.seconds()) > most_seconds) break;
        if (limit == 0) continue;
        add(sum, unit);
        if (bytes(sum, activations(sum, s)) > limit) break;
      }
      if (next == end) return {};
      starts[s] = next;
    }
    return next == 0 ? starts : std::vector<int>();
  }

  const std::vector<int>& units_;
  const std::vector<UnitCost>& costs_;
  const Pipeline& pipeline_;
  int stages_;
};

// The time from the first forward task to the last backward one.
double loop_seconds(const std::vector<UnitCost>& stages, const Pipeline& pipeline, bool in_step) {
  std::vector<double> slowest(pipeline.virtual_stages);
  std::vector<double> of_ranks(pipeline.pipeline_ranks);
  double ramp = 0;
  for (int s = 0; s < std::ssize(stages); ++s) {
    double& most = slowest[s / pipeline.pipeline_ranks];
    most = std::max(most, stages[s].seconds());
    of_ranks[s % pipeline.pipeline_ranks] += stages[s].seconds();
    // A late weight gradient is not on the way to the first stage, and also fills a gap.
    ramp += stages[s].seconds() - (pipeline.defers() ? 2 * stages[s].weight_gradients : 0);
  }
  // Pipeline ranks that run collectives must move in step, as those queue behind the transfers
  // between stages. Otherwise they may drift apart, and only the sum of each rank counts.
  double period = *std::ranges::max_element(of_ranks);
  if (in_step)
    period = std::accumulate(slowest.begin(), slowest.end(), 0.0) * (pipeline.defers() ? 1.06 : 1);
  const int pipeline_ranks = pipeline.pipeline_ranks;
  const int beats = pipeline.virtual_stages == 1 ? pipeline.micro_batches
                                                 : std::max(pipeline.micro_batches, pipeline_ranks);
  return beats * period +
         std::max(ramp, 0.0) / static_cast<double>(stages.size()) * (pipeline_ranks - 1);
}

Estimate estimate_split(const StageSplitter& splitter, const Pipeline& pipeline,
                        const Timing& timing, int stage_ranks, std::vector<int> starts) {
  std::vector<UnitCost> stages = splitter.stage_costs(starts);
  std::vector<UnitCost> pipeline_ranks(pipeline.pipeline_ranks);
  std::vector<double> saved(pipeline.pipeline_ranks);
  const bool in_step = std::ranges::any_of(
      stages, [](const UnitCost& stage) { return stage.communication > 0.02 * stage.compute; });
  for (int s = 1; s < std::ssize(stages); ++s) {
    // One message goes each way, and holds up both ends.
    const double link =
        (in_step ? 2 : 1) * timing.message(stages[s].entering,
                                           int64_t{(s - 1) % pipeline.pipeline_ranks} * stage_ranks,
                                           int64_t{s % pipeline.pipeline_ranks} * stage_ranks);
    stages[s].communication += link;
    stages[s - 1].communication += link;
  }
  for (int s = 0; s < std::ssize(stages); ++s) {
    add(pipeline_ranks[s % pipeline.pipeline_ranks], stages[s]);
    saved[s % pipeline.pipeline_ranks] +=
        splitter.activations(stages[s], s) + 2 * stages[s].entering;
  }
  Estimate result{.starts = std::move(starts)};
  double epilogue = 0;
  for (int b = 0; b < pipeline.pipeline_ranks; ++b) {
    const UnitCost& pipeline_rank = pipeline_ranks[b];
    result.bytes = std::max(result.bytes, splitter.bytes(pipeline_rank, saved[b]));
    epilogue = std::max(epilogue, pipeline_rank.step_compute + pipeline_rank.step_communication);
    result.time.compute +=
        (pipeline.micro_batches * pipeline_rank.compute + pipeline_rank.step_compute) /
        pipeline.pipeline_ranks;
    result.time.communication +=
        (pipeline.micro_batches * pipeline_rank.communication + pipeline_rank.step_communication) /
        pipeline.pipeline_ranks;
  }
  const double busy = result.time.total();
  const double end = std::max(loop_seconds(stages, pipeline, in_step) + epilogue,
                              timing.shared_floor(busy * pipeline.pipeline_ranks * stage_ranks));
  result.time.bubble = std::max(end - busy, 0.0);
  result.time.compute += timing.rates().step;
  return result;
}

}  // namespace

Costs::Costs(const Estimator& estimator, const ShardingCandidate& candidate, bool pipelined)
    : estimator_(estimator), micro_batches_(candidate.micro_batches), pipelined_(pipelined) {
  const SearchGraph& search_graph = estimator.search_graph();
  for (int p = 0; p < std::ssize(search_graph.parts); ++p) {
    parts_.push_back(estimator.cost(search_graph.parts[p], candidate.shardings[p], candidate));
    if (parts_.back().head_share) head_ = p;
  }
  for (const Edge& edge : search_graph.edges)
    edges_.push_back(estimator.cost(edge, candidate.shardings[edge.from],
                                    candidate.shardings[edge.to], candidate));
}

const std::vector<WeightCost>& Costs::weights_under(Zero zero) {
  const auto [entry, is_new] = weights_.try_emplace({zero.level, zero.group}, parts_.size());
  for (size_t p = 0; is_new && p < parts_.size(); ++p) {
    WeightCost& sum = entry->second[p];
    for (const WeightShare& weight : parts_[p].weights) {
      // In a pipeline, a second reader is likely on another stage, and has a whole copy there.
      if (!weight.first && !pipelined_) continue;
      const WeightCost cost = estimator_.cost(weight, weight.first ? zero : Zero(), micro_batches_);
      sum.beside.add(cost.beside);
      for (double WeightCost::*field :
           {&WeightCost::accumulation, &WeightCost::step_communication, &WeightCost::step_compute,
            &WeightCost::persistent, &WeightCost::gradients, &WeightCost::transient,
            &WeightCost::uncached_seconds, &WeightCost::cached_bytes}) {
        sum.*field += cost.*field;
      }
    }
  }
  return entry->second;
}

// The fraction of a part's result that exists at once. It is 1 unless the part is a chunked head,
// or of the loss that follows one.
double Costs::chunk_share(int p) const {
  const std::vector<Part>& parts = estimator_.search_graph().parts;
  return head_ >= 0 && parts[p].node >= parts[head_].node ? *parts_[head_].head_share : 1;
}

UnitCost Costs::cost_of(const Unit& unit, const std::vector<WeightCost>& weights,
                        Recompute recompute) const {
  const SearchGraph& search_graph = estimator_.search_graph();
  const size_t level = recompute == Recompute::kSelective ? 1 : 0;
  const bool full = recompute == Recompute::kFull && unit.recomputable;
  UnitCost cost;
  PerPass compute;
  PerPass awaited;
  PerPass beside;
  double gathered = 0;
  double unqueued = 0;  // Of `beside`, what nothing waits behind.
  for (int p : unit.parts) {
    const PartCost& part = parts_[p];
    compute.add(part.compute);
    awaited.add(part.communication);
    beside.add(weights[p].beside);
    compute.backward +=
        weights[p].accumulation +
        (!full && search_graph.parts[p].recomputed[level] ? part.compute.forward : 0);
    cost.step_compute += weights[p].step_compute;
    cost.step_communication += weights[p].step_communication;
    cost.persistent += weights[p].persistent;
    cost.gradients += weights[p].gradients;
    // A chunked head runs in the backward pass with its weight's gradient, so it saves and defers
    // nothing, and one chunk is transient.
    // Otherwise its result is saved, and the loss's gradient is written over that.
    const double share = chunk_share(p);
    double transient = part.transient;
    if (share < 1) {
      transient =
          part.head_share ? transient - (1 - share) * part.output_bytes[0] : transient * share;
    } else {
      cost.saved += part.saved[level];
      cost.saved_for_weights += part.saved_for_weights;
      cost.weight_gradients += part.weight_gradient;
      if (part.weight_gradient > 0) cost.deferred += part.output_bytes[0];
      if (part.head_share && part.saved[level] > 0) transient -= part.output_bytes[0];
    }
    cost.transient = std::max(cost.transient, transient);
    gathered += weights[p].transient;
  }
  for (int e : unit.edges) {
    const double hidden =
        std::min(edges_[e].hidden, parts_[search_graph.edges[e].to].weight_gradient);
    awaited.add({edges_[e].communication.forward, edges_[e].communication.backward - hidden});
    beside.backward += hidden;
    unqueued += hidden;
    cost.saved += edges_[e].saved;
  }
  for (const auto& [part, output] : unit.entering)
    cost.entering += parts_[part].output_bytes[output];
  cost.transient += gathered;
  if (full) {
    for (int at : unit.parts_again) {
      compute.backward += parts_[unit.parts[at]].compute.forward;
      awaited.backward += parts_[unit.parts[at]].communication.forward;
    }
    for (int at : unit.edges_again)
      awaited.backward += edges_[unit.edges[at]].communication.forward;
    cost.transient += std::exchange(cost.saved, cost.entering);
    cost.deferred += std::exchange(cost.saved_for_weights, 0);
  }
  const double overlap = estimator_.timing().rates().overlap;
  cost.compute = compute.both();
  cost.communication =
      exposed(compute.forward, awaited.forward, beside.forward, 0, overlap) +
      exposed(compute.backward, awaited.backward, beside.backward, unqueued, overlap);
  return cost;
}

std::vector<UnitCost> Costs::unit_costs(const Division& division, Zero zero, Recompute recompute) {
  const std::vector<WeightCost>& weights = weights_under(zero);
  std::vector<UnitCost> costs;
  for (const Unit& unit : division.kinds) costs.push_back(cost_of(unit, weights, recompute));
  // The stages are not chosen yet, so the whole graph stands for each of them.
  double saved = 0;
  double gradients = 0;
  for (const int kind : division.units) {
    saved += costs[kind].saved_for_weights;
    gradients += costs[kind].gradients;
  }
  if (has_room_for_weight_cache(micro_batches_, saved, gradients)) return costs;
  // Each step then casts the weights, and their copies are saved as activations are.
  for (size_t kind = 0; kind < costs.size(); ++kind) {
    for (const int p : division.kinds[kind].parts) {
      costs[kind].step_compute += weights[p].uncached_seconds;
      costs[kind].persistent -= weights[p].cached_bytes;
      costs[kind].saved += weights[p].cached_bytes;
    }
  }
  return costs;
}

std::pair<double, double> lower_bounds(const Division& division, const std::vector<UnitCost>& costs,
                                       int pipeline_ranks, int micro_batches) {
  UnitCost sum;
  for (int kind : division.units) add(sum, costs[kind]);
  return {
      (micro_batches * sum.seconds() + sum.step_compute + sum.step_communication) / pipeline_ranks,
      (sum.persistent + std::max(sum.gradients, sum.saved)) / pipeline_ranks};
}

Estimate estimate(const Division& division, const std::vector<UnitCost>& costs,
                  const Pipeline& pipeline, const Timing& timing, int stage_ranks, double limit,
                  std::vector<int> starts) {
  const StageSplitter splitter(division, costs, pipeline);
  const bool chooses_stages = starts.empty();
  Estimate quickest = estimate_split(splitter, pipeline, timing, stage_ranks,
                                     chooses_stages ? splitter.split(0) : std::move(starts));
  constexpr double kMostToShift = 1.5;
  if (!chooses_stages || quickest.bytes <= limit || quickest.bytes > limit * kMostToShift ||
      pipeline.virtual_stages > 1 || pipeline.pipeline_ranks == 1)
    return quickest;
  constexpr double kSafely = 0.97;
  starts = splitter.split(limit * kSafely);
  return starts.empty()
             ? quickest
             : estimate_split(splitter, pipeline, timing, stage_ranks, std::move(starts));
}

}  // namespace shardwright::internal
