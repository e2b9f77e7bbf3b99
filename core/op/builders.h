// Shorthands that add common nodes to a graph, for ops' compositions and for passes.
#pragma once

#include <string>

#include "core/base/promotion.h"
#include "core/op/op.h"

namespace shardwright::internal {

// `x` in that type, with no node if it has it already.
Tensor converted(const Tensor& x, DType dtype);
inline Tensor floated(const Tensor& x) { return converted(x, as_float(x.dtype())); }
// Constants in the graph of `beside`. `iota` is 0, 1, ..., count - 1.
Tensor iota(const Tensor& beside, int64_t count, DType dtype = DType::kInt64);
Tensor scalar(const Tensor& beside, const Attr& number, DType dtype);
// A matmul spelled as an einsum equation, such as "bsk,kn->bsn". A '.' is a dimension of size 1.
Tensor general_matmul(const std::string& equation, const Tensor& a, const Tensor& b, DType dtype);
// `length` elements along `axis`, `step` apart.
Tensor strided(const Tensor& x, int64_t axis, int64_t start, int64_t length, int64_t step);
// The inverse of `strided`: a dimension of `size` elements, with `fill` in all the other places.
Tensor placed(const Tensor& x, int64_t axis, int64_t start, int64_t size, int64_t step = 1,
              const Attr& fill = false);
// `values` shaped to broadcast against `x`, with its last dimension along `axis`.
Tensor along_axis(const Tensor& values, int64_t axis, const Tensor& x);

}  // namespace shardwright::internal
