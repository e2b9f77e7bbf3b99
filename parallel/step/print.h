// The values that the planner's passes hand on, as text with one line for each node.
#pragma once

#include <string>

#include "parallel/pipeline/order.h"
#include "parallel/step/step_graph.h"

namespace shardwright::internal {

// %4: float32[8, 6] = MatMul(%0, %1) "up" forward, stage 0 -> [8/2@1, 6]
// The stage and the layout appear once passes have chosen them.
std::string describe(const StepGraph& graph);

// forward, stage 0: %5: float32[8/2@1, 6] = all_reduce(%4) "up"
std::string describe(const SpmdGraph& spmd);

// The same lines, under the task that runs them and in its order.
std::string describe(const TaskedGraph& graph);

// For each pipeline rank, its tasks and its transfers to other ranks, in order.
std::string describe(const PipelineOrder& order);

}  // namespace shardwright::internal
