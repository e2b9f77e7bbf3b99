// The reference kernel of any tensor expression.
#pragma once

#include <array>

#include "core/call.h"
#include "core/device.h"

namespace shardwright::internal {

// A term's value: `real` if its type is a float, else `integer`.
struct Scalar {
  double real = 0;
  int64_t integer = 0;
};

// The value of a term that takes arguments and is neither a load nor a reduction.
// `argument_type` is the first argument's.
Scalar evaluate_operation(const Term& term, DType argument_type, const std::array<Scalar, 3>& args);

// Runs a generated call on host memory by the definition of its body: one element at a time, floats
// in float64, with every subscript checked. For tests; training never uses it.
void evaluate(const Call& call, const Operands& operands);

}  // namespace shardwright::internal
