// Convolution and its transpose. The batch and both channels can be sharded; the image cannot.
#include <fmt/format.h>

#include "core/op/rule.h"
#include "core/ops/convolution_sizes.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

using enum Convolution::Part;

Shape joined(Shape first, const Shape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Convolution sizes_of(const Types& inputs, const Attrs& attrs) {
  return {attrs, inputs[0].shape, inputs[1].shape, attr<Shape>(attrs, "shape")};
}

// A channel is (group, channel of the group). `order` is that of the operands and the result.
Rule rule_for(const std::array<Shape, 3>& shapes, const std::array<Convolution::Part, 3>& order) {
  const int64_t groups = shapes[kX][1] / std::max<int64_t>(shapes[kW][1], 1);
  Rule rule;
  const std::vector<int> batch = {rule.add(shapes[kX][0])};
  std::vector<int> channel;
  if (groups > 1) channel.push_back(rule.add(groups));
  std::vector<int> output = channel;
  channel.push_back(rule.add(shapes[kW][1]));
  output.push_back(rule.add(shapes[kW][0] / std::max<int64_t>(groups, 1)));
  std::array<Rule::Dims, 3> dims = {
      {{batch, channel}, {output, {channel.back()}}, {batch, output}}};
  for (size_t part = 0; part < dims.size(); ++part) {
    for (size_t d = 2; d < shapes[part].size(); ++d)
      dims[part].push_back({rule.add(shapes[part][d], false)});
  }
  rule.inputs = {dims[order[0]], dims[order[1]]};
  rule.outputs = {dims[order[2]]};
  return rule;
}

Rule with_bias(Rule rule, const Types& inputs) {
  if (inputs.size() > 2) rule.inputs.push_back({rule.outputs[0][1]});
  return rule;
}

// im2col: x[batch, channels, ...] -> [batch, channels, taps..., places...], with 0 for the padding.
void patches_body(Body& body) {
  const Shape& x = body.shape(0);
  const size_t dims = x.size() - 2;
  const Exprs at = body.indices(joined({x[0], x[1]}, body.get<Shape>("patches")));
  Exprs from = {at[0], at[1]};
  Expr inside = body.integer(1, DType::kBool);
  for (size_t d = 0; d < dims; ++d) {
    const auto setting = [&](const char* name) { return body.integer(body.get<Shape>(name)[d]); };
    const Expr place =
        at[2 + dims + d] * setting("stride") + at[2 + d] * setting("dilation") - setting("padding");
    from.push_back(nearest_within(place, x[d + 2]));
    inside = binary(Code::kAnd, inside, binary(Code::kEqual, from.back(), place));
  }
  const Expr element = body.load(0, from);
  body.store(at, select(inside, element, like(element, 0)), body.dtype(0));
}

// The inverse of Patches (col2im): each element is the sum of its copies.
void overlap_body(Body& body) {
  const Shape& patches = body.shape(0);
  const size_t dims = patches.size() / 2 - 1;
  const Exprs at = body.indices(joined({patches[0], patches[1]}, body.get<Shape>("image")));
  const Exprs taps =
      body.indices({patches.begin() + 2, patches.end() - static_cast<int64_t>(dims)});
  Exprs from = {at[0], at[1]};
  from.insert(from.end(), taps.begin(), taps.end());
  Expr inside = body.integer(1, DType::kBool);
  for (size_t d = 0; d < dims; ++d) {
    const auto setting = [&](const char* name) { return body.integer(body.get<Shape>(name)[d]); };
    const Expr start = at[2 + d] + setting("padding") - taps[d] * setting("dilation");
    const Expr window = binary(Code::kMax, start, body.integer(0)) / setting("stride");
    from.push_back(nearest_within(window, patches[2 + dims + d]));
    inside =
        binary(Code::kAnd, inside, binary(Code::kEqual, from.back() * setting("stride"), start));
  }
  const Expr element = body.load(0, from);
  body.store(at, body.reduce(Combiner::kSum, select(inside, element, like(element, 0)), taps),
             body.dtype(0));
}

// Letters: batch (n), group, output (k), element of a patch (r), place (p).
Tensor pure_convolve(const Tensors& inputs, const Attrs& given) {
  const Convolution c(given, inputs[0].shape(), inputs[1].shape(), attr<Shape>(given, "shape"));
  const DType dtype = given.contains("dtype") ? attr<DType>(given, "dtype") : inputs[0].dtype();
  const Shape patches = joined(c.spatial(kW), c.spatial(kY));
  const Attrs attrs = {{"stride", c.stride},
                       {"padding", c.padding},
                       {"dilation", c.dilation},
                       {"patches", patches},
                       {"image", c.spatial(kX)}};
  const int64_t patch = c.channels() * element_count(c.spatial(kW));
  const int64_t places = element_count(c.spatial(kY));
  const auto matrices = [&](int slot) {
    const Tensor& x = inputs[slot];
    if (c.order[slot] == kW) return x.reshape({c.groups(), c.outputs(), patch});
    if (c.order[slot] == kY) return x.reshape({c.batch(), c.groups(), c.outputs(), places});
    return apply("Patches", {x}, attrs).reshape({c.batch(), c.groups(), patch, places});
  };
  constexpr std::array kEquations = {"ngkp,gkr->ngrp", "ngrp,ngkp->gkr", "ngrp,gkr->ngkp"};
  const Tensor result = general_matmul(kEquations[c.wanted], matrices(0), matrices(1), dtype);
  if (c.wanted != kX) return result.reshape(c.shapes[c.wanted]);
  return apply("Overlap", {result.reshape(joined({c.batch(), c.shapes[kX][1]}, patches))}, attrs);
}

Tensors convolve_gradient(const Backward& b) {
  const Convolution c(b.attrs, b.inputs[0].shape(), b.inputs[1].shape(), b.y().shape());
  std::array<Tensor, 3> parts;
  parts[c.order[0]] = b.inputs[0];
  parts[c.order[1]] = b.inputs[1];
  parts[c.wanted] = b.dy();
  Tensors grads(2);
  for (size_t slot = 0; slot < grads.size(); ++slot) {
    if (!b.needed[slot]) continue;
    const Convolution::Part part = c.order[slot];
    Attrs attrs = b.attrs;
    attrs["wanted"] = std::string(1, "xwy"[part]);
    attrs["shape"] = c.shapes[part];
    attrs["dtype"] = b.grad_types[slot];
    grads[slot] =
        apply("ConvolveGrad", {parts[part == kX ? kY : kX], parts[part == kW ? kY : kW]}, attrs);
  }
  return grads;
}

// What both public ops are given.
class Setting {
 public:
  Setting(const Tensors& inputs, const Attrs& attrs, bool transposed)
      : x(inputs[0].shape()),
        w(inputs[1].shape()),
        dims(x.size() - 2),
        groups(checked_count("groups", attr<int64_t>(attrs, "groups"), 1)),
        inputs_(inputs) {
    require_float("x", inputs[0].dtype());
    require_float("weight", inputs[1].dtype());
    if (x.size() < 3 || dims > kMostSpatialDims || w.size() != x.size() || w[0] % groups != 0 ||
        x[1] % groups != 0 || (transposed ? x[1] != w[0] : x[1] / groups != w[1])) {
      throw ValueError(fmt::format(
          "x and the weight have shapes {} and {}, and groups is {}. x must be [batch, channels, "
          "...] with 1 to 3 more dimensions, and the weight [{} / groups, ...] with as many.",
          to_string(x), to_string(w), groups,
          transposed ? "channels, outputs" : "outputs, channels"));
    }
    stride = per_dimension(attrs, "stride", dims, 1);
    dilation = per_dimension(attrs, "dilation", dims, 1);
    padding = padding_of(attrs, dims);
  }

  int64_t span(size_t d) const { return (w[d + 2] - 1) * dilation[d] + 1; }

  Tensor convolve(const Tensor& image, const char* wanted, const Shape& even,
                  const Shape& shape) const {
    const DType dtype = promote(image.dtype(), inputs_[1].dtype());
    return apply("Convolve", {converted(image, dtype), converted(inputs_[1], dtype)},
                 {{"wanted", std::string(wanted)},
                  {"shape", shape},
                  {"stride", stride},
                  {"padding", even},
                  {"dilation", dilation}});
  }

  Tensor biased(const Tensor& y) const {
    if (inputs_.size() < 3) return y;
    Shape column(dims + 1, 1);
    column[0] = y.shape()[1];
    if (inputs_[2].shape() == Shape{column[0]}) return y + inputs_[2].reshape(column);
    throw ValueError(fmt::format("the bias has shape {}, but must have [{}], the outputs",
                                 to_string(inputs_[2].shape()), column[0]));
  }

  Shape x, w;
  size_t dims;
  int64_t groups;
  Shape stride, dilation, padding;

 private:
  const Tensors& inputs_;
};

Tensor padded(const Tensor& x, const Shape& widths) {
  return widths == Shape(widths.size()) ? x : ops::pad(x, widths);
}

// Libraries pad both sides alike, so the rest is padded first.
Tensor conv(const Tensors& inputs, const Attrs& attrs) {
  const Setting s(inputs, attrs, false);
  const bool same =
      attrs.contains("pad_mode") && choice_in(attrs, "pad_mode", {"same", "valid"}) == "same";
  if (same && s.stride != Shape(s.dims, 1))
    throw ValueError("the padding 'same' needs a stride of 1");
  Shape even;
  Shape widths(4);
  Shape y = {s.x[0], s.w[0]};
  for (size_t d = 0; d < s.dims; ++d) {
    const int64_t before = same ? (s.span(d) - 1) / 2 : s.padding[d];
    const int64_t after = same ? s.span(d) / 2 : s.padding[s.dims + d];
    even.push_back(std::min(before, after));
    widths.insert(widths.end(), {before - even[d], after - even[d]});
    y.push_back(window_count(before + s.x[d + 2] + after, s.w[d + 2], s.stride[d], s.dilation[d]));
  }
  return s.biased(s.convolve(padded(inputs[0], widths), "y", even, y));
}

// A library's result may be up to a stride longer than the least. The rest is cropped or padded
// after.
Tensor conv_transpose(const Tensors& inputs, const Attrs& attrs) {
  const Setting s(inputs, attrs, true);
  const Shape more = per_dimension(attrs, "output_padding", s.dims, 0);
  Shape even;
  Shape widths(4);
  Shape y = {s.x[0], s.w[1] * s.groups};
  for (size_t d = 0; d < s.dims; ++d) {
    const int64_t whole = (s.x[d + 2] - 1) * s.stride[d] + s.span(d);
    const int64_t before = s.padding[d];
    const int64_t after = s.padding[s.dims + d] - more[d];
    if (whole <= before + after) throw ValueError("the padding leaves nothing of the result");
    even.push_back(std::max<int64_t>(std::min(before, after + s.stride[d] - 1), 0));
    const int64_t extra = std::clamp<int64_t>(even[d] - after, 0, s.stride[d] - 1);
    y.push_back(whole - 2 * even[d] + extra);
    widths.insert(widths.end(), {even[d] - before, even[d] - after - extra});
  }
  return s.biased(padded(s.convolve(inputs[0], "x", even, y), widths));
}

Op& declare_convolve(OpList& op, const char* name) {
  Op& made = op(name)
                 .inputs({"a", "b"})
                 .traits(kBilinear | kConvolves)
                 .calls("convolve")
                 .composite(pure_convolve);
  made.types_fn = [](const Types& inputs, const Attrs& attrs) {
    const Convolution c = sizes_of(inputs, attrs);
    return Types{{attrs.contains("dtype") ? attr<DType>(attrs, "dtype") : inputs[0].dtype,
                  c.shapes[c.wanted]}};
  };
  made.node_rule_fn = [](const Types& inputs, const Attrs& attrs) {
    const Convolution c = sizes_of(inputs, attrs);
    return rule_for(c.shapes, c.order);
  };
  return made;
}

}  // namespace

void declare_convolutions(OpList& op) {
  op("Conv")
      .inputs({"x", "weight", "bias?"})
      .doc(
          "Convolves x[batch, channels, ...] by weight[outputs, channels / groups, ...], in one to "
          "three dimensions. `padding` may give both sides: all the widths before, then all those "
          "after. The batch and both channels can be sharded.")
      .settings("int[] stride=1, int[] padding=0, int[] dilation=1, int groups=1")
      .function("conv conv1d conv2d conv3d")
      .function("conv conv1d conv2d conv3d",
                "Tensor x, Tensor weight, Tensor bias=None, int[] stride=1, str "
                "padding:pad_mode='valid', int[] dilation=1, int groups=1")
      .traits(kMatrix | kTakesWeights)
      .batches(Batching::kBatchInFirst)
      .composite(conv)
      .rule([](const Types& x, const Types& y) {
        return with_bias(rule_for({x[0].shape, x[1].shape, y[0].shape}, {kX, kW, kY}), x);
      });
  op("ConvTranspose")
      .inputs({"x", "weight", "bias?"})
      .doc("The transpose of Conv, by weight[channels, outputs / groups, ...].")
      .settings(
          "int[] stride=1, int[] padding=0, int[] output_padding=0, int groups=1, int[] dilation=1")
      .function("conv_transpose conv_transpose1d conv_transpose2d conv_transpose3d")
      .traits(kMatrix | kTakesWeights)
      .batches(Batching::kBatchInFirst)
      .composite(conv_transpose)
      .rule([](const Types& x, const Types& y) {
        return with_bias(rule_for({y[0].shape, x[1].shape, x[0].shape}, {kY, kW, kX}), x);
      });
  // core/ops/convolution_sizes.h has their attributes. "shape" is the result's.
  declare_convolve(op, "Convolve").traits(kMatrix | kContraction).gradient(convolve_gradient);
  declare_convolve(op, "ConvolveGrad");
  op("Patches").inputs({"x"}).body(patches_body);
  op("Overlap").inputs({"patches"}).body(overlap_body);
}

}  // namespace shardwright::internal
