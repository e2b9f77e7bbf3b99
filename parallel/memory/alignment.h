// Aligns the operands of matmuls. A GPU's quickest kernels load rows that start on multiples of 16
// bytes, and cuBLAS falls back to much older ones for any others.
//
// GPT-2's logits are [tokens, 50257] in bfloat16, so every row but each eighth starts at an odd
// place. Their buffer gets a row stride of 50264, and so does that of their gradient. No shape
// changes, and nothing reads or writes the gaps.
//
// This runs on a whole program, so it reaches values that one task saves for another, bf16 weights
// and gradients. A buffer stays dense if a transfer or another library uses it, or if it is a feed
// or an output. A large matmul then works on an aligned copy.
#pragma once

#include "core/device/target.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// The program's buffers are not yet shared or placed. A plan that borrows its parameters from
// another leaves them as they lie.
void align_matmuls(const Stage& stage, int micro_batches, bool borrows_parameters,
                   const Target& target, Program& program);

}  // namespace shardwright::internal
