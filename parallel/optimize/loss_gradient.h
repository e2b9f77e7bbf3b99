// Puts the end of the forward pass and the start of the backward pass in one task.
#pragma once

#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// Where the backward pass begins with the gradient of a loss that fuses with it, with no matmul,
// transfer or recomputed node before it, moves that into the forward task. The loss and its
// gradient can then be one kernel, which reads the logits and writes over them.
SpmdGraph advance_loss_gradient(SpmdGraph spmd, int virtual_stages);

// Where the forward pass ends with a matmul that is worth taking in chunks of rows, moves it and
// what follows into the backward task. Each chunk's gradients can then be taken before the next, so
// the logits are never all in memory.
SpmdGraph delay_last_matmul(SpmdGraph spmd, int virtual_stages);

// The matmul that ends the forward pass, such as a language model's head, as one rank runs it.
struct HeadMatmul {
  int64_t rows = 0;
  int64_t columns = 0;
  DType dtype = DType::kFloat32;  // Of its result.
  bool shards_columns = false;
  bool is_recomputed = false;
  bool gathers_operand = false;  // ZeRO gathers its weight within the forward pass.
};

// How many of its rows are taken at a time; all of them unless `delay_last_matmul` moves it. The
// search's estimates decide by this too.
int64_t head_chunk_rows(const HeadMatmul& head);

}  // namespace shardwright::internal
