// Layout assignment for convolutions, which read and write images channels-last (NHWC).
//
// Shapes stay as the user wrote them. Only the order of a value's dimensions in memory changes, so
// no sharding, mark or checkpoint notices. Each convolution's image and result get the
// channels-last order, which then spreads from node to node, both to readers and to producers. A
// node's body shows which dimensions of two operands go together, so a user's op passes an order on
// as a norm, a pool or a transpose does:
//
//     value                        shape          order in memory
//     a = conv(x, w)               [N, C, H, W]   N, H, W, C
//     b = relu(a)                  [N, C, H, W]   N, H, W, C
//     c = transpose(b, 0, 2, 3, 1) [N, H, W, C]   Row-major, so a matmul reads it in place.
//
// What the outside sees, such as inputs and parameters, stays row-major. Any choice is correct,
// since fusion copies an operand that a library cannot read as it lies.
#pragma once

#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// Sets `SpmdValue::order`. A graph with no convolution is unchanged.
SpmdGraph assign_channels_last(SpmdGraph spmd);

}  // namespace shardwright::internal
