// Where the samples of a batch lie in a tensor.
#pragma once

#include <compare>
#include <vector>

#include "core/op/op.h"
#include "core/op/rule.h"

namespace shardwright::internal {

// Dimension `dim` is the product outer x size x inner, and the middle factor numbers the samples.
// For a batch of 8, cat([a, b]) has the factors 2 x 8 x 1, and a flattened [8, 5] has 1 x 8 x 5.
struct BatchAxis {
  int64_t dim = -1;  // Negative if the tensor has no samples.
  int64_t outer = 1;
  int64_t size = 1;
  int64_t inner = 1;

  explicit operator bool() const { return dim >= 0; }
  int64_t extent() const { return outer * size * inner; }
  // The distance between two places of one sample that differ only in the outer factor.
  int64_t period() const { return size * inner; }
  int64_t sample_at(int64_t place) const { return place / inner % size; }

  auto operator<=>(const BatchAxis&) const = default;
};

using BatchAxes = std::vector<BatchAxis>;

// The same samples after a reshape, or none if they are then spread over several dimensions.
BatchAxis reshaped(const BatchAxis& axis, const Shape& from, const Shape& to);

// The index of a rule that holds the samples of an operand, as `dim`, and that index's factors.
// It is none if no one index holds them, or if that index cannot be sharded.
BatchAxis in_indices(const Rule& rule, const Rule::Dims& operand, const BatchAxis& axis);
// The inverse of `in_indices`. It is none if the operand lacks the index.
BatchAxis in_operand(const Rule& rule, const Rule::Dims& operand, const BatchAxis& index);

// `x` with the dimension of `axis` replaced by `sizes`.
Tensor with_factors(const Tensor& x, const BatchAxis& axis, const Shape& sizes);
// `x` with the dimension of `axis` as two: the samples, and the outer x inner rows of each.
Tensor group_by_sample(const Tensor& x, const BatchAxis& axis);
Tensor ungroup_samples(const Tensor& grouped, const BatchAxis& axis);

// Whether the node is an Input, or an Identity that stands for one: the rows that a graph has taken
// from its inputs. Either has the attribute "batch_dim".
bool starts_batch(const Node& node);

}  // namespace shardwright::internal
