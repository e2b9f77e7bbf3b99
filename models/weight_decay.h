// Which parameters the optimizers that we make leave out of weight decay.
#pragma once

#include <vector>

#include "core/graph/ir.h"
#include "core/optim/optim.h"

namespace shardwright::internal {

// Groups with no weight decay, which hold the graph's trainable gains and biases and no other
// trainable parameter. Those are found by shape and use: a scalar or a vector that is no operand of
// a matmul, a convolution or a lookup, and anything that a norm scales or shifts by.
std::vector<optim::Group> groups_without_decay(const Ir& graph);

}  // namespace shardwright::internal
