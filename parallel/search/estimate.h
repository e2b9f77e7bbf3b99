// From the loads of a sketch's parts to the time and memory of a whole step.
#pragma once

#include "parallel/cost/simulate.h"
#include "parallel/pipeline/schedule.h"
#include "parallel/search/costs.h"

namespace shardwright::internal {

// Seconds and a rank's bytes, for one micro-batch unless they say "step".
struct UnitCost {
  double compute = 0;
  double communication = 0;  // Exposed.
  double weight_gradients = 0;
  double step_compute = 0;
  double step_communication = 0;
  double persistent = 0;
  double gradients = 0;
  double saved = 0;
  double saved_for_weights = 0;
  double deferred = 0;  // Gradients of results, which wait for a late weight gradient.
  double transient = 0;
  double entering = 0;

  double seconds() const { return compute + communication; }
};

// The loads of all of one spreading.
class Costs {
 public:
  Costs(const Estimator& estimator, const ShardingCandidate& candidate_sharding, bool pipelined);

  // Of each kind of unit.
  std::vector<UnitCost> unit_costs(const Division& division, Zero zero, Recompute recompute);

 private:
  const std::vector<WeightCost>& weights_under(Zero zero);
  UnitCost cost_of(const Unit& unit, const std::vector<WeightCost>& weights,
                   Recompute recompute) const;

  const Estimator& estimator_;
  int micro_batches_;
  bool pipelined_;
  std::vector<PartCost> parts_;
  std::vector<EdgeCost> edges_;
  std::map<std::pair<int, int>, std::vector<WeightCost>> weights_;
};

struct Estimate {
  StepTime time;
  double bytes = 0;
  std::vector<int> starts;  // Each stage's first unit.
};

// No pipeline of so many blocks does better in time, nor in bytes.
std::pair<double, double> lower_bounds(const Division& division, const std::vector<UnitCost>& costs,
                                       int pipeline_ranks, int micro_batches);

// With no `starts`, it makes the slowest stage as quick as `limit` bytes allow, or failing that as
// quick as can be.
Estimate estimate(const Division& division, const std::vector<UnitCost>& costs,
                  const Pipeline& pipeline, const Timing& timing, int stage_ranks, double limit,
                  std::vector<int> starts);

}  // namespace shardwright::internal
