// Random graphs in every element type, whose results no layout may change by a single bit.
#pragma once

#include "tests/parallel/random_graph.h"

namespace shardwright::testing {

// It has one output and no optimizer. Its dimensions are often shorter than the ranks that share
// them, so that some shards are empty.
RandomCase random_typed_case(uint64_t seed, bool marked = true);

// Integers from the whole of the type's range and often from its ends, or floats that are whole
// numbers from -2 to 2.
Array random_elements(const Shape& shape, DType dtype, uint64_t seed);

// Any of the element types.
DType random_dtype(uint64_t seed);

}  // namespace shardwright::testing
