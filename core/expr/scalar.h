// What each term means, on one element.
#pragma once

#include <array>

#include "core/expr/compute.h"

namespace shardwright::internal {

// A term's value: `real` if its type is a float, else `integer`, which holds a uint64 as its bits.
struct Scalar {
  double real = 0;
  int64_t integer = 0;
};

inline Scalar of_real(double value) { return {value, 0}; }
inline Scalar of_integer(int64_t value) { return {0, value}; }

// The value of a term that takes arguments and is neither a load nor a reduction.
// `argument_type` is the first argument's.
Scalar evaluate_operation(const Term& term, DType argument_type, const std::array<Scalar, 3>& args);

// Combines two partial results of a reduction. Each has a value for each of its arguments.
std::vector<Scalar> combine(const Term& reduction, const std::vector<Scalar>& a,
                            const std::vector<Scalar>& b);

}  // namespace shardwright::internal
