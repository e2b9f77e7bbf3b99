// Orders a backward task so that its collectives have work to run beside.
#pragma once

#include "parallel/pipeline/tasks.h"

namespace shardwright::internal {

// Nothing waits for a matmul that gives a weight's gradient. So it goes just after the start of the
// next collective that the pass must wait for, if one comes soon, as in Megatron-LM's asynchronous
// all-reduce.
TaskedGraph overlap_weight_gradients(TaskedGraph graph);

}  // namespace shardwright::internal
