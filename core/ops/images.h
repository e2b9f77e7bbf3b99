// Convolution, pooling and resizing, on x[batch, channels, ...] with one to three more dimensions.
#pragma once

#include <string>
#include <vector>

#include "core/graph/primitive.h"

namespace shardwright::ops {

// How a window moves. Each list has one number, or one for each dimension. `padding` may also have
// two for each: all those before, and then all those after.
struct Sliding {
  Shape stride = {};  // None means 1 in a convolution, and the window's size in a pool.
  Shape padding = {0};
  Shape dilation = {1};

  Attrs with(Attrs attrs) const {
    attrs.insert({{"stride", stride}, {"padding", padding}, {"dilation", dilation}});
    return attrs;
  }
};

// (x, weight[outputs, channels / groups, ...]), and perhaps a bias.
struct Conv : Primitive {
  explicit Conv(const Sliding& sliding = {}, int64_t groups = 1)
      : Primitive("Conv", sliding.with({{"groups", groups}})) {}
};

// (x, weight[channels, outputs / groups, ...]), and perhaps a bias.
struct ConvTranspose : Primitive {
  explicit ConvTranspose(const Sliding& sliding = {}, int64_t groups = 1,
                         const Shape& output_padding = {0})
      : Primitive("ConvTranspose",
                  sliding.with({{"groups", groups}, {"output_padding", output_padding}})) {}
};

// With `return_indices`, `apply` also gives each winner's place in its channel.
struct MaxPool : Primitive {
  explicit MaxPool(const Shape& kernel_size, const Sliding& sliding = {}, bool ceil_mode = false,
                   bool return_indices = false)
      : Primitive("MaxPool", sliding.with({{"kernel_size", kernel_size},
                                           {"ceil_mode", ceil_mode},
                                           {"return_indices", return_indices}})) {}
};

struct AvgPool : Primitive {
  explicit AvgPool(const Shape& kernel_size, const Sliding& sliding = {}, bool ceil_mode = false,
                   bool count_include_pad = true, int64_t divisor_override = 0)
      : Primitive("AvgPool", sliding.with({{"kernel_size", kernel_size},
                                           {"ceil_mode", ceil_mode},
                                           {"count_include_pad", count_include_pad},
                                           {"divisor_override", divisor_override}})) {}
};

struct AdaptiveAvgPool : Primitive {
  explicit AdaptiveAvgPool(const Shape& output_size)
      : Primitive("AdaptiveAvgPool", {{"output_size", output_size}}) {}
};

struct AdaptiveMaxPool : Primitive {
  explicit AdaptiveMaxPool(const Shape& output_size)
      : Primitive("AdaptiveMaxPool", {{"output_size", output_size}}) {}
};

// PyTorch's interpolate.
struct Resize : Primitive {
  explicit Resize(const Shape& size, const std::string& mode = "nearest",
                  bool align_corners = false, bool antialias = false)
      : Primitive("Resize", {{"size", size},
                             {"mode", mode},
                             {"align_corners", align_corners},
                             {"antialias", antialias}}) {}
};

// Element i along `axis` is x at the place (i + shift) * span / steps + origin.
struct Resample : Primitive {
  struct Grid {
    double shift = 0;
    double span = 1;
    double steps = 1;
    double origin = 0;
  };
  struct Filter {
    std::string mode = "linear";  // Or "cubic", "floor" or "ceil".
    double cubic_coefficient = -0.75;
    double width = 1;
    bool exclude_outside = false;
  };

  Resample(int64_t axis, int64_t size, const Grid& grid, const Filter& filter)
      : Primitive("Resample", {{"axis", axis},
                               {"size", size},
                               {"shift", grid.shift},
                               {"span", grid.span},
                               {"steps", grid.steps},
                               {"origin", grid.origin},
                               {"mode", filter.mode},
                               {"cubic_coefficient", filter.cubic_coefficient},
                               {"width", filter.width},
                               {"exclude_outside", filter.exclude_outside}}) {}
};

}  // namespace shardwright::ops
