// Puts the end of the forward pass and the start of the backward pass in one task.
#pragma once

#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// Where the backward pass begins with a cross-entropy's gradient, with no product, transfer or
// recomputed node before it, moves that into the forward task. The loss and its gradient can then
// be one kernel, which reads the logits and writes over them.
void advance_loss_gradient(SpmdGraph& spmd, int virtual_stages);

// Where the forward pass ends with a product that is worth taking in chunks of rows, moves it and
// what follows into the backward task. Each chunk's gradients can then be taken before the next.
void delay_last_matmul(SpmdGraph& spmd, int virtual_stages);

}  // namespace shardwright::internal
