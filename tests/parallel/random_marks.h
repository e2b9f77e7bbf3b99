#pragma once

#include <vector>

#include "core/graph/tensor.h"
#include "tests/parallel/dice.h"

namespace shardwright::testing {

// Marks the graph of `loss` with random strategies, stages and recompute flags, all valid on
// `devices` devices.
void mark_randomly(const Tensor& loss, int devices, Dice& dice);

}  // namespace shardwright::testing
