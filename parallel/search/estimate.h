// From the costs of a search graph's parts to the time and memory of a whole step. This is a closed
// formula, quick enough for thousands of candidates; the simulator then plays the best few.
#pragma once

#include "parallel/cost/simulate.h"
#include "parallel/pipeline/schedule.h"
#include "parallel/search/costs.h"

namespace shardwright::internal {

// What a unit or a stage costs one rank: seconds, and then bytes. Times and saved activations are
// for one micro-batch, unless their names say "step".
struct UnitCost {
  double compute = 0;
  double communication = 0;  // What compute does not hide.
  double weight_gradients = 0;
  double step_compute = 0;
  double step_communication = 0;
  double persistent = 0;
  double gradients = 0;
  double saved = 0;
  double saved_for_weights = 0;
  double deferred = 0;  // Gradients of results, which wait for a late weight gradient.
  double transient = 0;
  double entering = 0;  // What it receives from the units before it.

  double seconds() const { return compute + communication; }
};

// The costs of all the parts and edges of one sharding candidate.
class Costs {
 public:
  Costs(const Estimator& estimator, const ShardingCandidate& candidate, bool pipelined);

  // The cost of each kind of unit.
  std::vector<UnitCost> unit_costs(const Division& division, Zero zero, Recompute recompute);

 private:
  const std::vector<WeightCost>& weights_under(Zero zero);
  double chunk_share(int p) const;
  UnitCost cost_of(const Unit& unit, const std::vector<WeightCost>& weights,
                   Recompute recompute) const;

  const Estimator& estimator_;
  int micro_batches_;
  bool pipelined_;
  int head_ = -1;  // The part that gives large logits, if any.
  std::vector<PartCost> parts_;
  std::vector<EdgeCost> edges_;
  std::map<std::pair<int, int>, std::vector<WeightCost>> weights_;
};

struct Estimate {
  StepTime time;
  double bytes = 0;
  std::vector<int> starts;  // Each stage's first unit.
};

// The seconds and the bytes that no pipeline of so many ranks can beat.
std::pair<double, double> lower_bounds(const Division& division, const std::vector<UnitCost>& costs,
                                       int pipeline_ranks, int micro_batches);

// With no `starts`, it chooses the stages. It makes the slowest stage as quick as `limit` bytes
// allow, or failing that as quick as can be.
Estimate estimate(const Division& division, const std::vector<UnitCost>& costs,
                  const Pipeline& pipeline, const Timing& timing, int stage_ranks, double limit,
                  std::vector<int> starts);

}  // namespace shardwright::internal
