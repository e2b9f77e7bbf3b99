// Resizing, one dimension at a time. Places are worked out in float64, whatever the type of x.
#include <fmt/format.h>

#include <cmath>

#include "core/ops/convolution_sizes.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// Keys' cubic, which is 0 from a distance of 2 on.
Tensor cubic(const Tensor& distance, double a) {
  const Tensor near = ((a + 2) * distance - (a + 3)) * ops::square(distance) + 1;
  const Tensor far = (((distance - 5) * distance + 8) * distance - 4) * a;
  return ops::where(distance <= 1, near, ops::where(distance < 2, far, 0));
}

Tensor resample(const Tensors& inputs, const Attrs& attrs) {
  constexpr double kWidest = 1 << 20;
  const Tensor& x = inputs[0];
  const auto real = [&](const char* name) { return attr<double>(attrs, name); };
  const int64_t axis = axis_of(attrs, x.ndim());
  const int64_t last = checked_count("the size of a resized dimension", x.shape()[axis], 1) - 1;
  const std::string& mode = choice_in(attrs, "mode", {"floor", "ceil", "linear", "cubic"});
  const Tensor steps =
      iota(x, checked_count("size", attr<int64_t>(attrs, "size"), 1), DType::kFloat64);
  const Tensor centre = (steps + real("shift")) * real("span") / real("steps") + real("origin");
  const auto elements_at = [&](const Tensor& places) {
    return ops::gather(x, ops::clip(places.astype(DType::kInt64), 0, last), axis);
  };
  if (mode == "floor" || mode == "ceil")
    return elements_at(mode == "floor" ? ops::floor(centre) : ops::ceil(centre));

  require_float("x", x.dtype());
  const double width = real("width");
  if (!(width >= 1 && width <= kWidest))
    throw ValueError(fmt::format("width must be from 1 to {}, not {}", kWidest, width));
  const double reach = (mode == "cubic" ? 2 : 1) * width;
  const Tensor column = ops::expand_dims(centre, 1);
  const Tensor places = ops::floor(column - reach) + 1 +
                        iota(x, static_cast<int64_t>(std::ceil(2 * reach)), DType::kFloat64);
  const Tensor distance = ops::abs(places - column) / width;
  Tensor weights =
      mode == "cubic" ? cubic(distance, real("cubic_coefficient")) : ops::maximum(1 - distance, 0);
  const bool excludes = attr<bool>(attrs, "exclude_outside");
  if (excludes) weights = ops::where((places >= 0) & (places <= last), weights, 0);
  if (excludes || width > 1) weights = weights / weights.sum({1}, true);
  const Tensor elements = elements_at(places);
  return (elements * along_axis(weights.astype(x.dtype()), axis + 1, elements)).sum({axis + 1});
}

// `scale` is 0 where the size was given.
Tensor resized(const Tensor& x, int64_t axis, int64_t size, double scale, const Attrs& attrs) {
  const auto& mode = attr<std::string>(attrs, "mode");
  const auto before = static_cast<double>(x.shape()[axis]);
  const auto after = static_cast<double>(size);
  ops::Resample::Grid grid{.span = scale == 0 ? before : 1, .steps = scale == 0 ? after : scale};
  if (mode.starts_with("nearest")) {
    grid.shift = mode == "nearest" ? 0 : 0.5;
    return ops::Resample(axis, size, grid, {.mode = "floor"})(x);
  }
  if (attr<bool>(attrs, "align_corners")) {
    grid = {.span = size > 1 ? before - 1 : 0, .steps = std::max(after - 1, 1.0)};
  }
  // PyTorch's antialiasing filter lies between the elements even where the corners are aligned.
  if (!attr<bool>(attrs, "align_corners") || attr<bool>(attrs, "antialias")) {
    grid.shift = 0.5;
    grid.origin = -0.5;
  }
  ops::Resample::Filter filter{.mode = mode.ends_with("cubic") ? "cubic" : "linear"};
  if (attr<bool>(attrs, "antialias"))
    filter = {filter.mode, -0.5, std::max(grid.span / grid.steps, 1.0), true};
  return ops::Resample(axis, size, grid, filter)(x);
}

Tensor resize(const Tensors& inputs, const Attrs& attrs) {
  constexpr double kLargestScale = 1 << 24;
  Tensor x = ops::identity(inputs[0]);
  const std::string& mode = choice_in(
      attrs, "mode",
      {"nearest", "nearest-exact", "linear", "bilinear", "trilinear", "cubic", "bicubic", "area"});
  for (const char* setting : {"align_corners", "antialias"}) {
    if (attr<bool>(attrs, setting) && (mode.starts_with("nearest") || mode == "area")) {
      throw ValueError(fmt::format("{} needs a linear or cubic mode, and has no effect with '{}'",
                                   setting, mode));
    }
  }
  if (x.ndim() < 3)
    throw ValueError("x must be [batch, channels, ...] with one or more other dimensions");
  const size_t dims = x.ndim() - 2;
  const bool by_scale = attrs.contains("scale_factor");
  if (by_scale != attr<Shape>(attrs, "size").empty())
    throw ValueError("it needs a size or a scale_factor, and not both");
  std::vector<double> scales =
      by_scale ? attr<std::vector<double>>(attrs, "scale_factor") : std::vector{0.0};
  if (scales.size() == 1) scales.resize(dims, double{scales[0]});
  if (scales.size() != dims)
    throw ValueError(fmt::format("scale_factor must have one number, or {}", dims));
  Shape sizes = by_scale ? Shape() : per_dimension(attrs, "size", dims, 1);
  for (size_t d = 0; by_scale && d < dims; ++d) {
    if (!(scales[d] > 0 && scales[d] <= kLargestScale))
      throw ValueError(fmt::format("scale_factor must be above 0 and at most {}, not {}",
                                   kLargestScale, scales[d]));
    sizes.push_back(static_cast<int64_t>(static_cast<double>(x.shape()[d + 2]) * scales[d]));
  }
  if (mode == "area") return ops::AdaptiveAvgPool(sizes)(x);
  // Only PyTorch's plain cubic filter still applies a scale that leaves the size as it was.
  const bool always_scales = mode.ends_with("cubic") && !attr<bool>(attrs, "antialias") && by_scale;
  for (int64_t axis = x.ndim(); axis-- > 2;) {
    if (sizes[axis - 2] != x.shape()[axis] || (always_scales && scales[axis - 2] != 1))
      x = resized(x, axis, sizes[axis - 2], scales[axis - 2], attrs);
  }
  return x;
}

}  // namespace

void declare_resizing(OpList& op) {
  op("Resize")
      .inputs({"x"})
      .doc(
          "PyTorch's interpolate, of x[batch, channels, ...]. `mode` is 'nearest', "
          "'nearest-exact', 'linear' ('bilinear', 'trilinear'), 'cubic' ('bicubic') or 'area'.")
      .settings(
          "int[] size=None, float[] scale_factor=None, str mode='nearest', bool "
          "align_corners=None, bool antialias=False")
      .attr("align_corners", false)
      .function("interpolate resize")
      .batches(Batching::kBatchInFirst)
      .composite(resize);
  op("Resample")
      .inputs({"x"})
      .doc(
          "Resizes one dimension. Element i is x at the place (i + shift) * span / steps + origin, "
          "by the mode 'floor', 'ceil', 'linear' or 'cubic'. A `width` above 1 stretches the "
          "filter. Places outside x repeat its ends, or with exclude_outside have no weight.")
      .settings(
          "int axis, int size, float shift=0, float span=1, float steps=1, float origin=0, "
          "str mode='linear', float cubic_coefficient=-0.75, float width=1, bool "
          "exclude_outside=False")
      .function("resample")
      .composite(resample);
}

}  // namespace shardwright::internal
