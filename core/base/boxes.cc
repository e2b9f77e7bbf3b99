#include "core/base/boxes.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>

namespace shardwright::internal {

bool has_sound_size(const TensorType& type) {
  int64_t bytes = size_of(type.dtype);
  for (int64_t size : type.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) return false;
  }
  return true;
}

bool lies_within(const Box& box, const Shape& shape) {
  return std::ranges::equal(box, shape, [](const Range& range, int64_t size) {
    return 0 <= range.begin && range.begin <= range.end && range.end <= size;
  });
}

// The number of boxes over an element is the running sum, along every dimension, of +1 and -1 at
// the boxes' corners. So it is 1 everywhere just when their corners cancel the whole tensor's.
bool is_tiling(const std::vector<Box>& boxes, const Shape& shape) {
  constexpr size_t kMaxSplitDims = 16;
  if (element_count(shape) == 0) return true;
  std::vector<size_t> split;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (std::ranges::any_of(boxes, [&](const Box& box) { return box[d].size() != shape[d]; }))
      split.push_back(d);
  }
  if (split.size() > kMaxSplitDims) return false;

  std::map<Shape, int64_t> corners;
  const auto add = [&](const Box& box, int64_t sign) {
    Shape corner(split.size());
    for (unsigned ends = 0; ends < 1U << split.size(); ++ends) {
      for (size_t i = 0; i < split.size(); ++i)
        corner[i] = (ends >> i) & 1 ? box[split[i]].end : box[split[i]].begin;
      corners[corner] += std::popcount(ends) % 2 == 0 ? sign : -sign;
    }
  };
  for (const Box& box : boxes) add(box, 1);
  add(whole_box(shape), -1);
  return std::ranges::all_of(corners, [](const auto& corner) { return corner.second == 0; });
}

std::vector<Box> slabs_of(const Box& box, int64_t elements) {
  const int64_t count = element_count(shape_of(box));
  if (count <= elements) return {box};
  const int64_t rows = std::max<int64_t>(elements / (count / box[0].size()), 1);
  std::vector<Box> slabs;
  for (int64_t begin = box[0].begin; begin < box[0].end; begin += rows)
    slabs.emplace_back(box)[0] = {begin, std::min(begin + rows, box[0].end)};
  return slabs;
}

std::string slice_text(const Box& box) {
  std::vector<std::string> ranges;
  for (const Range& range : box) ranges.push_back(fmt::format("{}:{}", range.begin, range.end));
  return fmt::format("[{}]", fmt::join(ranges, ","));
}

}  // namespace shardwright::internal
