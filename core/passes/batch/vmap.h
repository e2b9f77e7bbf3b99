// Batching rules, as in JAX's vmap: several applications of one op become one application, to
// tensors that have a new first dimension with an element for each.
#pragma once

#include <optional>
#include <vector>

#include "core/op/op.h"

namespace shardwright::internal {

// One operand of all the applications.
struct Mapped {
  Tensor tensor;
  bool is_stacked = false;  // Otherwise it has no new dimension, and all of them read it whole.

  // The shape that one application sees.
  Shape shape() const;
  // The tensor with the new dimension, repeated if it had none.
  Tensor stacked(int64_t count) const;
};

// The stacked results of `count` applications, each of which gives the types `results`. At least
// one input must be stacked. It gives nothing for an op that has no rule or that draws random
// numbers, and may then have added nodes that nothing reads.
std::optional<Tensors> vmap(const Op& op, const Attrs& attrs, const std::vector<Mapped>& inputs,
                            const Types& results, int64_t count);

}  // namespace shardwright::internal
