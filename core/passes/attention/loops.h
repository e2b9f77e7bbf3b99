// The loops of an attention, and tensors as strided views that those loops run over.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/base/types.h"
#include "core/graph/tensor.h"

namespace shardwright::internal::masks {

// A query head is (head, group), and the heads of one group may share their keys and values.
enum Loop : uint8_t { kBatch, kHead, kGroup, kQuery, kKey, kFeature };
inline constexpr int kLoops = 6;

using Extents = std::array<int64_t, kLoops>;
// A set of loops, with a bit for each.
using LoopSet = uint32_t;
constexpr LoopSet set_of(std::initializer_list<Loop> loops) {
  LoopSet set = 0;
  for (const Loop loop : loops) set |= LoopSet{1} << loop;
  return set;
}

// `offset`, plus each loop's counter times its step. A loop of extent 1 always has the step 0.
struct Affine {
  // The counter that runs through `loops`, of which the last is the innermost.
  static Affine counter(const std::vector<Loop>& loops, const Extents& extents);

  Affine plus(const Affine& other, int64_t times = 1) const;
  LoopSet loops() const;
  int64_t lowest(const Extents& extents) const;
  int64_t highest(const Extents& extents) const;
  auto operator<=>(const Affine&) const = default;

  int64_t offset = 0;
  std::array<int64_t, kLoops> steps = {};
};

// The elements of a value at the row-major places `at`.
struct Strided {
  auto operator<=>(const Strided&) const = default;

  int value = 0;
  Affine at;
};

// The row-major place of some subscripts, and the reverse. The reverse fails where a loop runs over
// the end of one dimension into the next.
Affine place_of(const std::vector<Affine>& subscripts, const Shape& shape);
std::optional<std::vector<Affine>> subscripts_of(const Affine& place, const Shape& shape,
                                                 const Extents& extents);
// If `loop` does run over the end of a dimension: the steps that it takes within it. Otherwise 1.
int64_t inner_extent(const Affine& place, Loop loop, const Shape& shape, const Extents& extents);

// Whether reshapes, slices and a transpose can make the view from a tensor of `size` elements.
bool is_block(const Affine& at, int64_t size, const Extents& extents);
// Makes such a view of x, with one dimension for each list of loops. A dimension along which the
// view does not vary has the size 1.
Tensor block_of(const Tensor& x, const Affine& at, const std::vector<std::vector<Loop>>& dims,
                const Extents& extents);

// These add no node if x has that shape already.
Tensor reshaped(const Tensor& x, const Shape& shape);
Tensor broadcast(const Tensor& x, const Shape& shape);

}  // namespace shardwright::internal::masks
