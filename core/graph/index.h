// Indexing a tensor as NumPy does: Python's `x[...]`.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "core/graph/tensor.h"

namespace shardwright {

// Python's `start:stop:step`.
struct Slice {
  std::optional<int64_t> start = std::nullopt;
  std::optional<int64_t> stop = std::nullopt;
  int64_t step = 1;
};

struct Ellipsis {};
struct NewAxis {};

// A tensor holds integers, and picks along its dimension.
using Subscript = std::variant<int64_t, Slice, Ellipsis, NewAxis, Tensor>;

namespace ops {

Tensor index(const Tensor& x, const std::vector<Subscript>& subscripts, Location at = Location());

}  // namespace ops
}  // namespace shardwright
