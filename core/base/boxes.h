// Checks on shapes and boxes that come from outside.
#pragma once

#include <string>
#include <vector>

#include "core/base/types.h"

namespace shardwright::internal {

// Whether no size is negative, and the tensor's bytes can be counted in 63 bits.
bool has_sound_size(const TensorType& type);

bool lies_within(const Box& box, const Shape& shape);

// Whether boxes that lie within `shape` hold each of its elements exactly once. False if they split
// more than 16 dimensions.
bool is_tiling(const std::vector<Box>& boxes, const Shape& shape);

// The box, split along its first dimension into parts of at most `elements`, or else of one row.
std::vector<Box> slabs_of(const Box& box, int64_t elements);

// "[0:4,8:16]"
std::string slice_text(const Box& box);

}  // namespace shardwright::internal
