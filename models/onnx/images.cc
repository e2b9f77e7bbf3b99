// Convolution, pooling and resizing.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/ops/convolution_sizes.h"
#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

// A node's strides, dilations and pads, with `auto_pad` worked out.
struct Windows : ops::Sliding {
  Windows(Use& n, const Shape& x, Shape given_kernel)
      : kernel(std::move(given_kernel)), dims(kernel.size()) {
    require(dims > 0 && x.size() == dims + 2,
            "its input must be [batch, channels, ...], with as many more dimensions as its kernel");
    const Attrs attrs = {{"strides", n.get<Shape>("strides", {1})},
                         {"dilations", n.get<Shape>("dilations", {1})},
                         {"padding", n.get<Shape>("pads", {0})},
                         {"kernel_shape", kernel}};
    per_dimension(attrs, "kernel_shape", dims, 1);
    stride = per_dimension(attrs, "strides", dims, 1);
    dilation = per_dimension(attrs, "dilations", dims, 1);
    mode = n.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
    padding = mode == "NOTSET" ? padding_of(attrs, dims) : Shape(2 * dims);
    for (size_t d = 0; is_same() && d < dims; ++d)
      share(d, std::max<int64_t>((x[d + 2] - 1) / stride[d] * stride[d] + span(d) - x[d + 2], 0));
  }

  bool is_same() const { return mode.starts_with("SAME"); }
  int64_t span(size_t d) const { return (kernel[d] - 1) * dilation[d] + 1; }
  void share(size_t d, int64_t total) {
    padding[d] = mode == "SAME_UPPER" ? total / 2 : total - total / 2;
    padding[dims + d] = total - padding[d];
  }

  Shape kernel;
  size_t dims;
  std::string mode;
};

Windows windows_of_weight(Use& n, const Tensors& inputs) {
  Shape kernel;
  for (const int64_t d : axes_from(2, inputs[1])) kernel.push_back(inputs[1].shape()[d]);
  require(n.get("kernel_shape", kernel) == kernel, "its kernel_shape is not that of its weight");
  return {n, inputs[0].shape(), kernel};
}

std::vector<Operand> given_ones(Tensors inputs) {
  std::erase_if(inputs, [](const Tensor& x) { return !x; });
  return operands_of(inputs, Location());
}

Tensor conv_transpose(Use& n) {
  Windows w = windows_of_weight(n, n.inputs);
  Shape more = per_dimension({{"output_padding", n.get<Shape>("output_padding", {0})}},
                             "output_padding", w.dims, 0);
  const auto wanted = n.get<Shape>("output_shape", {});
  require(wanted.empty() || wanted.size() >= w.dims, "its output_shape is too short");
  for (size_t d = 0; d < w.dims && (w.is_same() || !wanted.empty()); ++d) {
    const int64_t size = n[0].shape()[d + 2];
    const int64_t asked = wanted.empty()
                              ? size * w.stride[d]
                              : checked_count("a size", wanted[wanted.size() - w.dims + d], 1);
    const int64_t total = (size - 1) * w.stride[d] + w.span(d) + more[d] - asked;
    w.share(d, std::max<int64_t>(total, 0));
    more[d] += std::max<int64_t>(-total, 0);
  }
  return ops::ConvTranspose(w, n.integer("group"), more).apply(given_ones(n.inputs))[0];
}

// With `auto_pad`, the size does not depend on `ceil_mode`.
bool rounds_up(Use& n, const Windows& w) { return n.flag("ceil_mode") && w.mode == "NOTSET"; }

Tensors max_pool(Use& n) {
  const Shape shape = n[0].shape();
  const Windows w(n, shape, n.get<Shape>("kernel_shape"));
  Tensors found = ops::MaxPool(w.kernel, w, rounds_up(n, w), n.wants(1)).apply({n[0]});
  const bool by_columns = n.flag("storage_order");
  if (!n.wants(1)) return found;
  const Shape strides = dense_strides(shape);
  Tensor place = found[1];
  for (size_t d = shape.size(); by_columns && d-- > 2;) {
    const Tensor digit = ops::floor_divide(found[1], strides[d]) % shape[d];
    place = d + 1 == shape.size() ? digit : place * shape[d] + digit;
  }
  const Tensor channel = iota(n[0], shape[0] * shape[1]).reshape({shape[0], shape[1]});
  return {found[0], place + along_axis(channel, 1, place) * strides[1]};
}

Tensor max_unpool(Use& n) {
  Shape shape = n[0].shape();
  const Windows w(n, shape, n.get<Shape>("kernel_shape"));
  for (size_t d = 0; d < w.dims; ++d)
    shape[d + 2] =
        (shape[d + 2] - 1) * w.stride[d] + w.kernel[d] - w.padding[d] - w.padding[w.dims + d];
  check_shape(shape, 1);
  const Tensor zeros = filled(n.graph, {element_count(shape)}, 0, n[0].dtype());
  const Tensor y =
      ops::ScatterSlices(0)(zeros, n[1].reshape({-1}), n[0].reshape({-1})).reshape(shape);
  require(!n.has(2) || n.integers(2) == shape,
          "an output_shape other than the kernel's own is not supported, as runtimes differ on it");
  return y;
}

double power_of(Use& n) { return n.opset < 2 ? n.real("p") : static_cast<double>(n.integer("p")); }

Tensor lp_pool(Use& n) {
  const Windows w(n, n[0].shape(), n.get<Shape>("kernel_shape"));
  const double p = power_of(n);
  return ops::pow(ops::AvgPool(w.kernel, w, rounds_up(n, w), true, 1)(ops::pow(ops::abs(n[0]), p)),
                  1 / p);
}

class Resizer {
 public:
  // `scales` is the slot of that input, and `sizes` follows it. Until opset 11, places are only
  // scaled.
  Resizer(Use& n, size_t scales, bool is_old)
      : n_(n), is_old_(is_old), axes_(n.get("axes", axes_from(0, n[0]))) {
    for (int64_t& axis : axes_) axis = checked_axis(axis, n[0].ndim());
    mode_ = n.choice("mode", {"nearest", "linear", "bilinear", "cubic"});
    placing_ = is_old ? "asymmetric"
                      : n.choice("coordinate_transformation_mode",
                                 {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                                  "align_corners", "asymmetric", "tf_half_pixel_for_nn"});
    rounding_ =
        n.choice("nearest_mode", {"floor", "ceil", "round_prefer_floor", "round_prefer_ceil"});
    n.ignore("extrapolation_value");
    filter_ = {mode_ == "cubic" ? "cubic" : "linear", n.get("cubic_coeff_a", 0.0), 1,
               n.flag("exclude_outside")};
    antialias_ = n.flag("antialias");
    const std::string policy =
        n.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
    if (n.has(scales + 1)) {
      from_sizes(n.integers(scales + 1), policy);
    } else {
      from_scales(n.has(scales) ? n.known(scales).values() : n.get<std::vector<double>>("scales"));
    }
  }

  Tensor run() const {
    Tensor x = mode_ == "nearest" || is_float(n_[0].dtype()) ? ops::identity(n_[0])
                                                             : n_[0].astype(DType::kFloat64);
    for (size_t i = axes_.size(); i-- > 0;) {
      if (exact_[i] != length(i) || placing_ == "tf_half_pixel_for_nn") x = resized(x, i);
    }
    return is_float(n_[0].dtype()) || mode_ == "nearest" ? x : ops::round(x);
  }

 private:
  double length(size_t i) const { return static_cast<double>(n_[0].shape()[axes_[i]]); }

  void add(double exact, double size) {
    require(size >= 1 && size < kMaxElements, "its result would be empty, or too large");
    exact_.push_back(exact);
    sizes_.push_back(static_cast<int64_t>(size));
  }

  void from_scales(const std::vector<double>& scales) {
    require(scales.size() == axes_.size(), "it needs a scale for each axis");
    for (size_t i = 0; i < scales.size(); ++i)
      add(length(i) * scales[i], std::floor(static_cast<float>(length(i) * scales[i])));
  }

  void from_sizes(const Shape& sizes, const std::string& policy) {
    require(sizes.size() == axes_.size(), "it needs a size for each axis");
    std::vector<double> scales;
    for (size_t i = 0; i < sizes.size(); ++i)
      scales.push_back(static_cast<double>(sizes[i]) / length(i));
    const double common =
        policy == "not_larger" ? std::ranges::min(scales) : std::ranges::max(scales);
    for (size_t i = 0; i < sizes.size(); ++i) {
      const double exact = policy == "stretch" ? static_cast<double>(sizes[i]) : common * length(i);
      add(exact, std::round(exact));
    }
  }

  ops::Resample::Grid grid_of(size_t i) const {
    const double exact = exact_[i];
    if (placing_ == "asymmetric") return {0, length(i), exact, 0};
    if (placing_ == "tf_half_pixel_for_nn") return {0.5, length(i), exact, 0};
    if ((placing_ == "align_corners" || placing_ == "pytorch_half_pixel") && sizes_[i] == 1)
      return {.span = 0};
    if (placing_ == "align_corners") {
      const auto size = static_cast<double>(sizes_[i]);
      require(std::abs(exact - size) < 1e-4 || n_.opset >= 19,
              "before opset 19, ONNX's text and its tests disagree on align_corners where a scale "
              "gives no whole size. Give sizes, or use a later opset");
      return {0, length(i) - 1, size - 1, 0};
    }
    const double lost =
        placing_ == "half_pixel_symmetric" ? 1 - static_cast<double>(sizes_[i]) / exact : 0;
    return {0.5, length(i), exact, length(i) / 2 * lost - 0.5};
  }

  Tensor resized(const Tensor& x, size_t i) const {
    ops::Resample::Grid grid = grid_of(i);
    ops::Resample::Filter filter = filter_;
    if (antialias_) filter.width = std::max(length(i) / exact_[i], 1.0);
    if (mode_ == "nearest") {
      const bool up = is_old_ ? exact_[i] < length(i)
                              : rounding_ == "ceil" || rounding_ == "round_prefer_floor";
      filter.mode = up ? "ceil" : "floor";
      if (rounding_.starts_with("round")) grid.origin += up ? -0.5 : 0.5;
    }
    return ops::Resample(axes_[i], sizes_[i], grid, filter)(x);
  }

  Use& n_;
  bool is_old_;
  Axes axes_;
  std::string mode_, placing_, rounding_;
  ops::Resample::Filter filter_;
  bool antialias_ = false;
  std::vector<double> exact_;  // Each size before it is rounded.
  Shape sizes_;
};

}  // namespace

Tensor convolved(Use& n, Tensors inputs) {
  const Windows w = windows_of_weight(n, inputs);
  return ops::Conv(w, n.integer("group")).apply(given_ones(std::move(inputs)))[0];
}

void declare_images(Operators& add) {
  add("Conv", [](Use& n) { return convolved(n, n.inputs); });
  add("ConvTranspose", conv_transpose);
  add("MaxPool", max_pool);
  add("MaxUnpool", max_unpool);
  add("AveragePool", [](Use& n) {
    const Windows w(n, n[0].shape(), n.get<Shape>("kernel_shape"));
    return ops::AvgPool(w.kernel, w, rounds_up(n, w), n.flag("count_include_pad"))(n[0]);
  });
  add("LpPool", lp_pool);
  add("GlobalAveragePool", [](Use& n) { return n[0].mean(axes_from(2, n[0]), true); });
  add("GlobalMaxPool", [](Use& n) { return n[0].max(axes_from(2, n[0]), true); });
  add("GlobalLpPool",
      [](Use& n) { return ops::norm(n[0], power_of(n), axes_from(2, n[0]), true); });
  add("Resize", [](Use& n) { return Resizer(n, n.opset < 11 ? 1 : 2, n.opset < 11).run(); });
  add(
      "Upsample", [](Use& n) { return Resizer(n, 1, true).run(); }, 7);
}

}  // namespace shardwright::internal::onnx
