// What the declarations of reductions share. Each has the attributes "axes" and "keepdims".
#pragma once

#include "core/ops/families.h"

namespace shardwright::internal {

Op& declare_reduction(OpList& op, const char* name, const char* functions, std::string doc,
                      const std::string& more_settings = "");

DType sum_type(DType dtype);
Shape reduced_shape(const Tensor& x, const Axes& axes, bool keepdims);
// How many elements of `x` go into each result.
int64_t reduced_count(const Tensor& x, const Attrs& attrs);
// A result that has kept the reduced dimensions of `x`, without them unless "keepdims".
Tensor as_asked(const Tensor& result, const Tensor& x, const Attrs& attrs);

}  // namespace shardwright::internal
