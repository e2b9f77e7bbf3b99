// Reading the attributes that many ops share.
#pragma once

#include <string>
#include <vector>

#include "core/base/types.h"
#include "core/graph/tensor.h"

namespace shardwright::internal {

// An attribute that holds a bool, an integer or a float. A missing one is a TypeError.
const Attr& number_in(const Attrs& attrs, const std::string& name);
// Attribute "axis", counted from the front.
int64_t axis_of(const Attrs& attrs, size_t ndim);
// For each dimension, whether `axes` has it. No axes means all.
std::vector<bool> chosen_dims(const Axes& axes, size_t ndim);

}  // namespace shardwright::internal
