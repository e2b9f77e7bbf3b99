// A discrete-event simulator, which plays a plan on a cluster to predict the time of a step.
#pragma once

#include "parallel/cost/cluster.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// Seconds, as the mean over the stages.
struct StepTime {
  double compute = 0;
  double communication = 0;  // What compute does not hide.
  double bubble = 0;         // Waiting for another stage, or for a core.

  double total() const { return compute + communication + bubble; }
};

// One run of a task that computes.
struct TimedTask {
  int stage = 0;
  int entry = 0;  // In its program's order.
  double begin = 0;
  double end = 0;
};

// The first rank of each stage stands for it, since that has the largest shards. As in a worker,
// a rank's transfers run one at a time beside its kernels, and one between stages needs both ends.
StepTime simulate(const PlanData& plan, const Cluster& cluster,
                  std::vector<TimedTask>* timeline = nullptr);

}  // namespace shardwright::internal
