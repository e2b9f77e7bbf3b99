// Orders a backward task so that its collectives have work to run beside.
#pragma once

#include "parallel/pipeline/tasks.h"

namespace shardwright::internal {

// A product that gives a weight's gradient holds nothing up. So it goes just after the start of the
// next collective that the pass must wait for, if one comes soon.
void overlap_weight_gradients(const SpmdGraph& spmd, TaskGraph& tasks);

}  // namespace shardwright::internal
