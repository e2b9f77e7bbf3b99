// The reference kernel of any tensor expression.
#pragma once

#include "core/device/call.h"
#include "core/device/device.h"
#include "core/expr/scalar.h"

namespace shardwright::internal {

// Runs a generated call on host memory by the definition of its body: one element at a time, floats
// in float64, with every subscript checked. For tests; training never uses it.
void evaluate(const Call& call, const Operands& operands);

}  // namespace shardwright::internal
