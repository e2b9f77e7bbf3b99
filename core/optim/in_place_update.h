// Elementwise ops that write over a parameter and its state, unless the step is not finite.
#pragma once

#include "core/expr/body.h"
#include "core/op/op.h"
#include "core/optim/definition.h"

namespace shardwright::internal {

// One element of each operand, by the operand's name and in the parameter's type.
using NamedElements = std::map<std::string, Expr, std::less<>>;

// Gives the new element of the parameter, and then that of each state tensor.
using UpdateFormula = std::function<Exprs(const NamedElements& x, const Attrs& settings)>;

// Makes `op` a whole update in one node. Its operands are "parameter", the `state` tensors,
// "gradient" and the group's `scalars`. The fuser would also make one kernel of the same update in
// ordinary ops, but one node for each parameter is much quicker to plan.
void declare_fused_update(Op& op, const std::vector<std::string>& state,
                          const std::vector<std::string>& scalars, UpdateFormula formula);

// Applies the built-in op of that name, which `declare_fused_update` has made.
UpdateResults apply_fused_update(std::string_view name, const UpdateOperands& operands);

// Adds the node that writes `results` over the parameter and its state, unless a fused update has
// made them. Results that are missing or of another shape are a ValueError.
void write_in_place(const UpdateOperands& operands, const UpdateResults& results);

}  // namespace shardwright::internal
