// A convolution's geometry in three spatial dimensions. One with fewer gets leading ones of size 1.
#pragma once

#include <algorithm>
#include <array>

#include "core/ops/convolution_sizes.h"

namespace shardwright::internal {

struct ConvolutionWindow {
  using Triple = std::array<int64_t, kMostSpatialDims>;

  explicit ConvolutionWindow(const Convolution& c)
      : image(in_three_dimensions(c.spatial(Convolution::kX), 1)),
        taps(in_three_dimensions(c.spatial(Convolution::kW), 1)),
        result(in_three_dimensions(c.spatial(Convolution::kY), 1)),
        stride(in_three_dimensions(c.stride, 1)),
        padding(in_three_dimensions(c.padding, 0)),
        dilation(in_three_dimensions(c.dilation, 1)) {}

  static Triple in_three_dimensions(const Shape& numbers, int64_t fill) {
    Triple all = {fill, fill, fill};
    std::copy(numbers.rbegin(), numbers.rend(), all.rbegin());
    return all;
  }

  static int64_t volume(const Triple& sizes) { return sizes[0] * sizes[1] * sizes[2]; }

  // Along dimension d, the place in the image that a tap reads for a place in the result. It may
  // lie in the padding.
  int64_t place_read(size_t d, int64_t place, int64_t tap) const {
    return place * stride[d] + tap * dilation[d] - padding[d];
  }

  bool is_in_image(size_t d, int64_t place) const { return place >= 0 && place < image[d]; }

  Triple image, taps, result, stride, padding, dilation;
};

}  // namespace shardwright::internal
