// Generated calls on the awkward values of each element type, and their results by arithmetic in
// 128-bit integers and long doubles.
#pragma once

#include <string>
#include <vector>

#include "tests/cuda/harness.h"

namespace shardwright::internal {

// Holds every value of every element type.
using Number = long double;
using Numbers = std::vector<Number>;

struct TypeCase {
  struct Result {
    std::string name;
    Numbers values;
    Number tolerance = 0;  // Relative.
  };

  Call call;
  Contents start;
  std::vector<Result> results;  // For each output.
};

Numbers numbers_of(const Array& array);

// For each of the 13 types: every operation on every pair of its values, its casts, its comparisons
// with other types, and its reductions. And float16's rounding at and beside every tie.
std::vector<TypeCase> type_cases();

}  // namespace shardwright::internal
