// The gradient of tensor expressions, as tensor expressions.
#pragma once

#include "core/expr/te/nodes.h"

namespace shardwright::internal::te {

// The gradient of each of `inputs`, where `heads` are those of `outputs`. It is zero for one that
// they do not vary smoothly with.
Tensors gradients(const Tensors& outputs, const Tensors& heads, const Tensors& inputs);

// The gradient of the tensor that term `load` of `op` reads, through that load alone.
// `contribution` gives what one step of the operation's indices adds to the element that it reads.
Tensor scatter(const Operation& op, int load,
               const std::function<Expr(const Exprs& indices)>& contribution);

}  // namespace shardwright::internal::te
