// What the planner asks about a call of the kind "matmul".
#pragma once

#include "core/device/call.h"
#include "core/device/target.h"

namespace shardwright::internal {

// The dimension of a matmul's [batch, rows, columns] operand that has its leading dimension, the
// stride from one contiguous row or column to the next.
int leading_dim(const View& matrices);

// Whether an operand's offset, leading dimension and batch stride are all multiples of `bytes`.
bool is_aligned(const View& operand, int64_t bytes);

// Whether the call is a matmul with an operand that is less aligned than the target's quickest
// kernels need. A product with a vector does not count, as those kernels would not serve it anyway.
bool is_misaligned_matmul(const Call& call, const Target& target);

}  // namespace shardwright::internal
