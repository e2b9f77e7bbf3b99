// Builds each stage's programs: one for each set of ranks whose shards have the same shapes.
#pragma once

#include "kernels/program.h"
#include "parallel/pipeline/order.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

struct Programs {
  PlanData plan;
  std::vector<SlowNode> slow_nodes;  // Those that fusion has found.
};

// Fuses each task into calls, and places their buffers. An evaluation plan `borrows_parameters`,
// and so does not choose how they lie.
Programs build_programs(const TaskedGraph& graph, const PipelineOrder& order, const Target& target,
                        int stage_ranks, int micro_batches, bool borrows_parameters);

}  // namespace shardwright::internal
