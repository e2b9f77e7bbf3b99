#include "core/passes/batch/batch_axis.h"

#include <numeric>

namespace shardwright::internal {
namespace {

// The one of `extents` that holds a factor of `size`, which has `outer` before it in their product.
BatchAxis locate(const Shape& extents, int64_t outer, int64_t size) {
  for (int64_t d = 0; d < std::ssize(extents) && extents[d] > 0; ++d) {
    if (extents[d] % (outer * size) == 0) return {d, outer, size, extents[d] / (outer * size)};
    if (outer % extents[d] != 0) break;
    outer /= extents[d];
  }
  return {};
}

// `x` with `count` dimensions from `dim` on replaced by `sizes`.
Tensor refactored(const Tensor& x, int64_t dim, int64_t count, const Shape& sizes) {
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + dim, shape.begin() + dim + count), sizes.begin(),
               sizes.end());
  return shape == x.shape() ? x : x.reshape(shape);
}

Tensor swapped_with_next(const Tensor& x, int64_t dim) {
  Axes order(x.ndim());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[dim], order[dim + 1]);
  return x.transpose(order);
}

}  // namespace

BatchAxis reshaped(const BatchAxis& axis, const Shape& from, const Shape& to) {
  if (!axis || element_count(from) == 0) return {};
  return locate(to, element_count({from.begin(), from.begin() + axis.dim}) * axis.outer, axis.size);
}

BatchAxis in_indices(const Rule& rule, const Rule::Dims& operand, const BatchAxis& axis) {
  if (!axis) return {};
  Shape extents;
  for (const int index : operand[axis.dim]) extents.push_back(rule.indices[index].extent);
  BatchAxis found = locate(extents, axis.outer, axis.size);
  if (!found) return {};
  found.dim = operand[axis.dim][found.dim];
  return rule.indices[found.dim].shardable ? found : BatchAxis();
}

BatchAxis in_operand(const Rule& rule, const Rule::Dims& operand, const BatchAxis& index) {
  for (int64_t d = 0; index && d < std::ssize(operand); ++d) {
    BatchAxis found{-1, index.outer, index.size, index.inner};
    for (const int other : operand[d]) {
      if (other == index.dim) {
        found.dim = d;
      } else {
        (found ? found.inner : found.outer) *= rule.indices[other].extent;
      }
    }
    if (found) return found;
  }
  return {};
}

Tensor with_factors(const Tensor& x, const BatchAxis& axis, const Shape& sizes) {
  return refactored(x, axis.dim, 1, sizes);
}

Tensor group_by_sample(const Tensor& x, const BatchAxis& axis) {
  if (axis.outer == 1) return with_factors(x, axis, {axis.size, axis.inner});
  const Tensor factors = with_factors(x, axis, {axis.outer, axis.size, axis.inner});
  return refactored(swapped_with_next(factors, axis.dim), axis.dim + 1, 2,
                    {axis.outer * axis.inner});
}

Tensor ungroup_samples(const Tensor& grouped, const BatchAxis& axis) {
  if (axis.outer == 1) return refactored(grouped, axis.dim, 2, {axis.extent()});
  const Tensor factors = refactored(grouped, axis.dim + 1, 1, {axis.outer, axis.inner});
  return refactored(swapped_with_next(factors, axis.dim), axis.dim, 3, {axis.extent()});
}

bool starts_batch(const Node& node) {
  return (is_input(node) || node.op->is(Movement::kIdentity)) && node.attrs.contains("batch_dim");
}

}  // namespace shardwright::internal
