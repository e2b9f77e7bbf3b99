// The bf16 weight cache. Under mixed precision, matmuls read a bfloat16 copy of each float32
// weight. The update has the new weight in a register, so it also writes that copy for the next
// step, which then need not read the weight to cast it.
//
// A cached copy is never freed. So a weight is cached only if its copy would be in memory at its
// stage's peak anyway, and is otherwise cast in each step.
#pragma once

#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// The two conditions for caching, which the search's estimates also use.
//
// Without micro-batches the copies would be freed by the time that all the gradients exist. They
// then cost nothing only if the activations that are saved for library calls outweigh the
// gradients.
inline bool has_room_for_weight_cache(int micro_batches, double saved_bytes,
                                      double gradient_bytes) {
  return micro_batches > 1 || saved_bytes >= gradient_bytes;
}
// Whether a copy that these passes read lives until the backward pass in any case.
inline bool copy_lives_until_backward(int micro_batches, bool forward_reads, bool backward_reads) {
  return backward_reads || (forward_reads && micro_batches > 1);
}

// The cast of a cached parameter moves to kInit, and its result becomes a kWeightCache port and one
// more output of the node that writes the parameter.
SpmdGraph cache_bf16_weights(SpmdGraph spmd, int stages, int micro_batches);

}  // namespace shardwright::internal
