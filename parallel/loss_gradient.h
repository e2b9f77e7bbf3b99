// Orders the start of the backward pass with the forward pass.
#pragma once

#include "parallel/partition.h"

namespace shardwright::internal {

// On the loss's stage, moves the backward nodes that come before any product, transfer or
// recomputed node into the forward task. A loss and its gradient can then be one kernel, which
// reads the logits and writes over them.
void advance_loss_gradient(Spread& spread);

}  // namespace shardwright::internal
