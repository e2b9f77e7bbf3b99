// Which launches a GPU replays as one CUDA graph. The runtime records by this rule, and the planner
// counts the graphs' memory by it.
#pragma once

#include <vector>

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// Consecutive launches of a task. A graph holds its launches' addresses and arguments, and these
// repeat every `period` micro-batches. So all runs with the same `number` and the same
// micro-batch % period share one graph.
struct LaunchStretch {
  int first = 0;  // Among the task's instructions.
  int count = 0;
  int period = 1;
  int number = 0;  // Stretches of the same calls have the same one.
};

// For each task of the program, the stretches that are worth a graph.
std::vector<std::vector<LaunchStretch>> launch_stretches(const PlanData& plan,
                                                         const Program& program);

struct GraphCount {
  int64_t graphs = 0;
  int64_t launches = 0;  // In all the graphs together.

  bool operator==(const GraphCount&) const = default;
};

GraphCount count_graphs(const PlanData& plan, const Program& program);

}  // namespace shardwright::internal
