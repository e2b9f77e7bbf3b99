#include "core/passes/attention/loops.h"

#include <algorithm>
#include <numeric>

#include "core/ops/structure.h"

namespace shardwright::internal::masks {
namespace {

struct BlockAxis {
  int64_t step = 0;
  int64_t extent = 1;
};

// A shape for a whole tensor in which each of some axes is a slice of one dimension. The axes come
// with the largest step first, and one more dimension holds what lies within the smallest step.
struct Nesting {
  Shape shape;
  Shape starts;
};

std::optional<Nesting> nesting_of(const std::vector<BlockAxis>& sorted, int64_t offset,
                                  int64_t size) {
  Nesting nesting;
  for (const auto& [step, extent] : sorted) {
    if (step <= 0 || size % step != 0 || offset / step + extent > size / step) return std::nullopt;
    nesting.shape.push_back(size / step);
    nesting.starts.push_back(offset / step);
    offset %= step;
    size = step;
  }
  nesting.shape.push_back(size);
  nesting.starts.push_back(offset);
  return nesting;
}

// The axes that have a step, in the order in which they are given.
Tensor sliced_block(Tensor x, int64_t offset, std::vector<BlockAxis> axes) {
  std::erase_if(axes, [](const BlockAxis& axis) { return axis.step == 0; });
  std::vector<BlockAxis> sorted = axes;
  std::ranges::sort(sorted, std::greater(), &BlockAxis::step);
  Nesting nesting = nesting_of(sorted, offset, element_count(x.shape())).value();
  if (nesting.shape.back() == 1) nesting.shape.pop_back();
  x = reshaped(x, nesting.shape);
  Shape shape;
  for (int64_t d = 0; d < std::ssize(nesting.shape); ++d) {
    const int64_t extent = d < std::ssize(sorted) ? sorted[d].extent : 1;
    if (extent < nesting.shape[d]) x = ops::narrow(x, d, nesting.starts[d], extent);
    if (d < std::ssize(sorted)) shape.push_back(extent);
  }
  Shape order;
  for (const BlockAxis& axis : axes)
    order.push_back(std::ranges::find(sorted, axis.step, &BlockAxis::step) - sorted.begin());
  return std::ranges::is_sorted(order) ? x : reshaped(x, shape).transpose(order);
}

}  // namespace

Affine Affine::counter(const std::vector<Loop>& loops, const Extents& extents) {
  Affine counter;
  int64_t step = 1;
  for (auto loop = loops.rbegin(); loop != loops.rend(); ++loop) {
    if (extents[*loop] > 1) counter.steps[*loop] = step;
    step *= extents[*loop];
  }
  return counter;
}

Affine Affine::plus(const Affine& other, int64_t times) const {
  Affine sum = *this;
  sum.offset += other.offset * times;
  for (int loop = 0; loop < kLoops; ++loop) sum.steps[loop] += other.steps[loop] * times;
  return sum;
}

LoopSet Affine::loops() const {
  LoopSet set = 0;
  for (int loop = 0; loop < kLoops; ++loop) set |= steps[loop] != 0 ? LoopSet{1} << loop : 0;
  return set;
}

int64_t Affine::lowest(const Extents& extents) const {
  int64_t least = offset;
  for (int loop = 0; loop < kLoops; ++loop)
    least += std::min<int64_t>(steps[loop], 0) * (extents[loop] - 1);
  return least;
}

int64_t Affine::highest(const Extents& extents) const {
  return -Affine().plus(*this, -1).lowest(extents);
}

Affine place_of(const std::vector<Affine>& subscripts, const Shape& shape) {
  Affine place;
  for (size_t d = 0; d < shape.size(); ++d) place = subscripts[d].plus(place, shape[d]);
  return place;
}

std::optional<std::vector<Affine>> subscripts_of(const Affine& place, const Shape& shape,
                                                 const Extents& extents) {
  std::vector<Affine> subscripts(shape.size());
  Affine rest = place;
  for (size_t d = shape.size(); d-- > 0;) {
    if (shape[d] == 0) return std::nullopt;
    const auto take_digit = [&](int64_t& number) {
      const int64_t digit = number % shape[d];
      number /= shape[d];
      return digit;
    };
    subscripts[d].offset = take_digit(rest.offset);
    for (int loop = 0; loop < kLoops; ++loop)
      subscripts[d].steps[loop] = take_digit(rest.steps[loop]);
    if (subscripts[d].lowest(extents) < 0 || subscripts[d].highest(extents) >= shape[d])
      return std::nullopt;
  }
  return rest == Affine() ? std::optional(subscripts) : std::nullopt;
}

int64_t inner_extent(const Affine& place, Loop loop, const Shape& shape, const Extents& extents) {
  const int64_t step = place.steps[loop];
  int64_t span = 1;
  for (size_t d = shape.size(); d > 0 && span <= step;) span *= shape[--d];
  if (step <= 0 || span % step != 0) return 1;
  const int64_t inner = span / step;
  return inner < extents[loop] && extents[loop] % inner == 0 ? inner : 1;
}

bool is_block(const Affine& at, int64_t size, const Extents& extents) {
  std::vector<BlockAxis> axes;
  for (int loop = 0; loop < kLoops; ++loop) {
    if (at.steps[loop] != 0) axes.push_back({at.steps[loop], extents[loop]});
  }
  std::ranges::sort(axes, std::greater(), &BlockAxis::step);
  return at.offset >= 0 && at.offset < size && nesting_of(axes, at.offset, size);
}

Tensor block_of(const Tensor& x, const Affine& at, const std::vector<std::vector<Loop>>& dims,
                const Extents& extents) {
  std::vector<BlockAxis> axes;
  Shape wanted;
  for (const std::vector<Loop>& loops : dims) {
    const size_t first = axes.size();
    int64_t& size = wanted.emplace_back(1);
    if (std::ranges::all_of(loops, [&](Loop loop) { return at.steps[loop] == 0; })) continue;
    for (const Loop loop : loops) {
      const BlockAxis axis{at.steps[loop], extents[loop]};
      if (axis.extent == 1) continue;
      size *= axis.extent;
      if (axes.size() > first && axes.back().step == axis.step * axis.extent) {
        axes.back() = {axis.step, axes.back().extent * axis.extent};
      } else {
        axes.push_back(axis);
      }
    }
  }
  Shape own;
  Shape repeated;
  for (const auto& [step, extent] : axes) {
    own.push_back(step == 0 ? 1 : extent);
    repeated.push_back(extent);
  }
  const Tensor block = sliced_block(x, at.offset, axes);
  return reshaped(own == repeated ? block : broadcast(reshaped(block, own), repeated), wanted);
}

Tensor reshaped(const Tensor& x, const Shape& shape) {
  return x.shape() == shape ? x : x.reshape(shape);
}

Tensor broadcast(const Tensor& x, const Shape& shape) {
  return x.shape() == shape ? x : ops::broadcast_to(x, shape);
}

}  // namespace shardwright::internal::masks
