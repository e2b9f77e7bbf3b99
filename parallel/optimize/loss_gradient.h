// Puts the end of the forward pass and the start of the backward pass in one task.
#pragma once

#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// Where the backward pass begins with the gradient of a loss that fuses with it, with no matmul,
// transfer or recomputed node before it, moves that into the forward task. The loss and its
// gradient can then be one kernel, which reads the logits and writes over them.
SpmdGraph advance_loss_gradient(SpmdGraph spmd, int virtual_stages);

}  // namespace shardwright::internal
