// The sizes of a convolution, which ties x[batch, channels, ...], w[outputs, channels / groups,
// ...] and y[batch, outputs, ...]. Any two give the third: y itself, or the gradient of x or of w.
#pragma once

#include <array>

#include "core/device/call.h"

namespace shardwright::internal {

constexpr size_t kMostSpatialDims = 3;

// Attribute "wanted" is "y", "x" or "w", and the operands are then (x, w), (y, w) or (x, y).
// Attributes "stride", "padding" and "dilation" have a number for each spatial dimension. Padding
// is the same on both sides.
struct Convolution {
  enum Part : uint8_t { kX, kW, kY };

  // Sizes that do not belong together are a ValueError.
  Convolution(const Attrs& attrs, const Shape& first, const Shape& second, const Shape& result);
  explicit Convolution(const Call& call)
      : Convolution(call.attrs, call.inputs[0].shape, call.inputs[1].shape, call.outputs[0].shape) {
  }

  int64_t batch() const { return shapes[kX][0]; }
  int64_t groups() const { return shapes[kX][1] / std::max<int64_t>(channels(), 1); }
  // The input and output channels of one group.
  int64_t channels() const { return shapes[kW][1]; }
  int64_t outputs() const { return shapes[kW][0] / std::max<int64_t>(groups(), 1); }
  Shape spatial(Part part) const { return {shapes[part].begin() + 2, shapes[part].end()}; }
  // [batch, m, n, k] of a matmul that is as much work.
  Shape as_product() const;

  Part wanted = kY;
  std::array<Part, 3> order{};  // The operands, and then the result.
  std::array<Shape, 3> shapes;
  Shape stride;
  Shape padding;
  Shape dilation;
};

// The dimensions of x, w or y from the outermost in memory to the innermost, as the library call
// has them: {0, 2, 3, 1} for four, which is NHWC. And the strides of a dense tensor in that order.
std::vector<int> channels_last_order(size_t dims);
Shape channels_last_strides(const Shape& shape);

// How many windows fit along one dimension, or a ValueError if none does.
int64_t window_count(int64_t padded_size, int64_t window, int64_t stride, int64_t dilation);

// A list attribute with a number for each of `dims` dimensions, each at least `least`.
Shape per_dimension(const Attrs& attrs, const std::string& name, size_t dims, int64_t least);
// Attribute "padding": the widths before each dimension, and then those after.
Shape padding_of(const Attrs& attrs, size_t dims);

}  // namespace shardwright::internal
