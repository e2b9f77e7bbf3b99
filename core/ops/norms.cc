// Softmax, norms and dropout.
#include <fmt/format.h>

#include <numeric>

#include "core/base/random.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// The last dimensions of x: those of "normalized_shape" or of the weight, or else one.
Axes normalized_axes(const Tensors& inputs, const Attrs& attrs) {
  require_float("x", inputs[0].dtype());
  const Shape shape = inputs[0].shape();
  if (shape.empty()) throw ValueError("x must have at least one dimension");
  Shape last = attr<Shape>(attrs, "normalized_shape");
  if (last.empty() && inputs.size() > 1) last = inputs[1].shape();
  if (last.empty()) last = {shape.back()};
  if (last.size() > shape.size() || !std::equal(last.rbegin(), last.rend(), shape.rbegin())) {
    throw ValueError(
        fmt::format("it normalises over the shape {}, but x, of shape {}, must end in that",
                    to_string(last), to_string(shape)));
  }
  for (size_t i = 1; i < inputs.size(); ++i) {
    if (inputs[i].shape() == last) continue;
    throw ValueError(fmt::format("input {} has shape {}, but must have {}, the end of x's shape", i,
                                 to_string(inputs[i].shape()), to_string(last)));
  }
  Axes axes(last.size());
  std::iota(axes.begin(), axes.end(), -std::ssize(last));
  return axes;
}

// Applies the weight and the bias, if they are among the inputs from `first` on.
Tensor affine(Tensor x, const Tensors& inputs, size_t first = 1) {
  if (inputs.size() > first) x = x * inputs[first];
  return inputs.size() > first + 1 ? x + inputs[first + 1] : x;
}

Tensor weighted(const Backward& b) { return b.inputs.size() > 1 ? b.dy() * b.inputs[1] : b.dy(); }

Tensors with_affine_gradients(const Backward& b, const Tensor& by_x, const Tensor& normed) {
  Tensors grads = {by_x};
  if (b.inputs.size() > 1) grads.push_back(unbroadcast(b.dy() * normed, b.inputs[1]));
  if (b.inputs.size() > 2) grads.push_back(unbroadcast(b.dy(), b.inputs[2]));
  return grads;
}

Tensors layer_norm(const Tensors& x, const Attrs& attrs) {
  const Axes axes = normalized_axes(x, attrs);
  const Tensor mean = x[0].mean(axes, true);
  const Tensor centred = x[0] - mean;
  const Tensor scale =
      ops::rsqrt(ops::square(centred).mean(axes, true) + attr<double>(attrs, "eps"));
  return {affine(centred * scale, x), mean, scale};
}

Tensors layer_norm_gradient(const Backward& b) {
  const Axes axes = normalized_axes(b.inputs, b.attrs);
  const Tensor& scale = b.outputs[2];
  const Tensor normed = (b.x() - b.outputs[1]) * scale;
  const Tensor grad = weighted(b);
  const Tensor shift = grad.mean(axes, true);
  const Tensor slope = (grad * normed).mean(axes, true);
  return with_affine_gradients(b, (grad - shift - normed * slope) * scale, normed);
}

Tensors rms_norm(const Tensors& x, const Attrs& attrs) {
  const Axes axes = normalized_axes(x, attrs);
  const Tensor scale = ops::rsqrt(ops::square(x[0]).mean(axes, true) + attr<double>(attrs, "eps"));
  return {affine(x[0] * scale, x), scale};
}

Tensors rms_norm_gradient(const Backward& b) {
  const Tensor& scale = b.outputs[1];
  const Tensor normed = b.x() * scale;
  const Tensor grad = weighted(b);
  const Tensor slope = (grad * normed).mean(normalized_axes(b.inputs, b.attrs), true);
  return with_affine_gradients(b, (grad - normed * slope) * scale, normed);
}

// The inputs after x, each with a value for each channel, shaped to broadcast against x.
Tensors by_channel(Tensors inputs) {
  require_float("x", inputs[0].dtype());
  const Shape shape = inputs[0].shape();
  if (shape.size() < 2) throw ValueError("x must be [batch, channels, ...]");
  Shape column(shape.size() - 1, 1);
  column[0] = shape[1];
  for (size_t i = 1; i < inputs.size(); ++i) {
    if (inputs[i].shape() != Shape{shape[1]}) {
      throw ValueError(fmt::format("input {} has shape {}, but must have [{}], the channels of x",
                                   i, to_string(inputs[i].shape()), shape[1]));
    }
    inputs[i] = inputs[i].reshape(column);
  }
  return inputs;
}

Tensor group_norm(const Tensors& inputs, const Attrs& attrs) {
  const Tensors x = by_channel(inputs);
  const int64_t channels = x[0].shape()[1];
  const int64_t groups = checked_count("num_groups", attr<int64_t>(attrs, "num_groups"), 1);
  if (channels % groups != 0) {
    throw ValueError(fmt::format("{} groups do not divide the {} channels", groups, channels));
  }
  Tensors grouped;
  for (const Tensor& input : x) {
    Shape shape = input.shape();
    const auto channel = shape.begin() + (grouped.empty() ? 1 : 0);
    *channel /= groups;
    shape.insert(channel, groups);
    grouped.push_back(input.reshape(shape));
  }
  return apply("StandardiseGroups", grouped, attrs).reshape(x[0].shape());
}

// In these, x is [batch, group, channel of the group, ...]. A sum goes over each channel's pixels
// first and then over the group, which is quick whether channels or pixels are adjacent in memory.
Tensor sum_of_pixels(const Tensor& x) {
  Axes axes(x.ndim() - 3);
  std::iota(axes.begin(), axes.end(), 3);
  return axes.empty() ? x : x.sum(axes, true);
}

Tensor mean_of_group(const Tensor& channel_sums, const Tensor& x) {
  const Shape& shape = x.shape();
  return channel_sums.sum({2}, true) / element_count(Shape(shape.begin() + 2, shape.end()));
}

// (x - mean) * scale * weight + bias. The small factors are multiplied first, so that only three
// nodes are as large as x, and rematerialisation may repeat them.
Tensor standardised(const Tensors& x, const Tensor& mean, const Tensor& scale) {
  const Tensor scaled = (x[0] - mean) * (x.size() > 1 ? scale * x[1] : scale);
  return x.size() > 2 ? scaled + x[2] : scaled;
}

Tensors standardise_groups(const Tensors& x, const Attrs& attrs) {
  const Tensor mean = mean_of_group(sum_of_pixels(x[0]), x[0]);
  const Tensor variance = mean_of_group(sum_of_pixels(ops::square(x[0] - mean)), x[0]);
  const Tensor scale = ops::rsqrt(variance + attr<double>(attrs, "eps"));
  return {standardised(x, mean, scale), mean, scale};
}

Tensors standardise_groups_gradient(const Backward& b) {
  const Tensor& scale = b.outputs[2];
  const Tensor& dy = b.dy();
  const Tensor normed = (b.x() - b.outputs[1]) * scale;
  const Tensor shift = sum_of_pixels(dy);
  const Tensor slope = sum_of_pixels(dy * normed);
  const auto by_weight = [&](const Tensor& t) { return b.inputs.size() > 1 ? t * b.inputs[1] : t; };
  Tensors grads = {(by_weight(dy) - mean_of_group(by_weight(shift), dy) -
                    normed * mean_of_group(by_weight(slope), dy)) *
                   scale};
  if (b.inputs.size() > 1) grads.push_back(unbroadcast(slope, b.inputs[1]));
  if (b.inputs.size() > 2) grads.push_back(unbroadcast(shift, b.inputs[2]));
  return grads;
}

Axes all_but_channels(const Tensor& x) {
  Axes axes(x.ndim());
  std::iota(axes.begin(), axes.end(), 0);
  axes.erase(axes.begin() + 1);
  return axes;
}

// Also gives the batch's mean and variance.
Tensors standardise(const Tensors& x, const Attrs& attrs) {
  const Axes axes = all_but_channels(x[0]);
  const Tensor mean = x[0].mean(axes, true);
  const Tensor variance = ops::square(x[0] - mean).mean(axes, true);
  const Tensor scale = ops::rsqrt(variance + attr<double>(attrs, "eps"));
  return {converted(standardised(x, mean, scale), x[0].dtype()), mean, variance, scale};
}

// The two sums that x's gradient needs are the gradients of the weight and the bias.
Tensors standardise_gradient(const Backward& b) {
  const Axes axes = all_but_channels(b.x());
  const Tensor& scale = b.outputs[3];
  const Tensor normed = (b.x() - b.outputs[1]) * scale;
  const Tensor shift = b.dy().sum(axes, true);
  const Tensor slope = (b.dy() * normed).sum(axes, true);
  const int64_t count = element_count(b.x().shape()) / element_count(scale.shape());
  const Tensor gain = b.inputs.size() > 1 ? scale * b.inputs[1] : scale;
  Tensors grads = {(b.dy() - shift / count - normed * (slope / count)) * gain};
  if (b.inputs.size() > 1) grads.push_back(slope.reshape(b.inputs[1].shape()));
  if (b.inputs.size() > 2) grads.push_back(shift.reshape(b.inputs[2].shape()));
  return grads;
}

Tensors batch_norm(const Tensors& inputs, const Attrs& attrs) {
  const Tensors x = by_channel(inputs);
  require_float("running_mean", x[1].dtype());
  require_float("running_var", x[2].dtype());
  if (!attr<bool>(attrs, "training")) {
    const Tensor scale = ops::rsqrt(x[2] + attr<double>(attrs, "eps"));
    return {converted(affine((x[0] - x[1]) * scale, x, 3), x[0].dtype()), ops::identity(inputs[1]),
            ops::identity(inputs[2])};
  }
  Tensors learned = x;
  learned.erase(learned.begin() + 1, learned.begin() + 3);
  const Tensors found =
      apply(TensorAccess::ir(x[0]),
            {.op = &builtin_op("Standardise"), .attrs = attrs, .inputs = values_of(learned)});
  const double count =
      static_cast<double>(element_count(x[0].shape())) / static_cast<double>(x[0].shape()[1]);
  const double unbiased = attr<bool>(attrs, "unbiased") ? count / std::max(count - 1, 1.0) : 1;
  const auto blended = [&](const Tensor& running, const Tensor& now) {
    const Tensor change = now.detach().reshape(running.shape()) - running;
    return converted(running + change * attr<double>(attrs, "momentum"), running.dtype());
  };
  return {found[0], blended(inputs[1], found[1]), blended(inputs[2], found[2] * unbiased)};
}

Tensor dropout(const Tensors& x, const Attrs& attrs) {
  require_float("x", x[0].dtype());
  const auto p = attr<double>(attrs, "p");
  if (!(p >= 0 && p <= 1)) throw ValueError(fmt::format("p must be from 0 to 1, not {}", p));
  if (!attr<bool>(attrs, "training")) return ops::identity(x[0]);
  const Tensor words =
      apply("RandomWords", {step_of(TensorAccess::ir(x[0]))}, {{"shape", x[0].shape()}});
  return ops::where(words < int64_t{dropout_threshold(p)}, 0, x[0] * (p < 1 ? 1 / (1 - p) : 0));
}

Axes along(const Attrs& attrs) { return {attr<int64_t>(attrs, "axis")}; }

Tensor below_largest(const Tensor& x, const Attrs& attrs) {
  require_float("x", x.dtype());
  return x - x.max(along(attrs), true);
}

void declare_softmax(OpList& op) {
  op("Softmax")
      .inputs({"x"})
      .doc("exp(x) / sum(exp(x)) along `axis`.")
      .settings("int axis=-1")
      .function("softmax .softmax")
      .computes(Arithmetic::kSoftmax)
      .batches(Batching::kAlongAxis)
      .composite([](const Tensors& x, const Attrs& attrs) {
        const Tensor weights = ops::exp(below_largest(x[0], attrs));
        return weights / weights.sum(along(attrs), true);
      })
      .gradient([](const Backward& b) {
        return b.y() * (b.dy() - (b.dy() * b.y()).sum(along(b.attrs), true));
      });
  op("LogSoftmax")
      .inputs({"x"})
      .doc("log(softmax(x)), with no underflow.")
      .settings("int axis=-1")
      .function("log_softmax .log_softmax")
      .batches(Batching::kAlongAxis)
      .traits(kWide)
      .composite([](const Tensors& x, const Attrs& attrs) {
        const Tensor shifted = below_largest(x[0], attrs);
        return shifted - ops::log(ops::exp(shifted).sum(along(attrs), true));
      })
      .gradient([](const Backward& b) {
        return b.dy() - ops::exp(b.y()) * b.dy().sum(along(b.attrs), true);
      });
}

}  // namespace

void declare_norms(OpList& op) {
  declare_softmax(op);
  op("LayerNorm")
      .inputs({"x", "weight?", "bias?"})
      .doc(
          "(x - mean) / sqrt(var + eps) * weight + bias, over the last dimensions: those of "
          "normalized_shape or of the weight, or else one.")
      .settings("float eps=1e-5, int[] normalized_shape=None")
      .function(
          "layer_norm",
          "Tensor x, int[] normalized_shape, Tensor weight=None, Tensor bias=None, float eps=1e-5")
      .function("layer_norm", "Tensor x, Tensor weight=None, Tensor bias=None, float eps=1e-5")
      .traits(kNormalizes)
      .batches(Batching::kLastDims)
      .composite(layer_norm)
      .saves(2)
      .gradient(layer_norm_gradient);
  op("RmsNorm")
      .inputs({"x", "weight?"})
      .doc("x / sqrt(mean(x * x) + eps) * weight, over the same dimensions as LayerNorm.")
      .settings("float eps=1e-5, int[] normalized_shape=None")
      .function("rms_norm", "Tensor x, int[] normalized_shape, Tensor weight=None, float eps=1e-5")
      .function("rms_norm", "Tensor x, Tensor weight=None, float eps=1e-5")
      .traits(kNormalizes)
      .batches(Batching::kLastDims)
      .composite(rms_norm)
      .saves(1)
      .gradient(rms_norm_gradient);
  op("GroupNorm")
      .inputs({"x", "weight?", "bias?"})
      .doc("Normalises each group of channels in each sample of x[batch, channels, ...].")
      .settings("int num_groups, float eps=1e-5")
      .function("group_norm",
                "Tensor x, int num_groups, Tensor weight=None, Tensor bias=None, float eps=1e-5")
      .traits(kNormalizes)
      .batches(Batching::kBatchInFirst)
      .composite(group_norm);
  op("BatchNorm")
      .inputs({"x", "running_mean", "running_var", "weight?", "bias?"})
      .doc(
          "Normalises each channel of x[batch, channels, ...] over the whole batch, on all "
          "devices, so it allows no micro-batches. A training step updates the two buffers; "
          "evaluation uses them. With `unbiased`, the variance that it keeps is divided by the "
          "count less 1.")
      .settings("bool training=True, float momentum=0.1, float eps=1e-5, bool unbiased=True")
      .function("batch_norm")
      .traits(kNormalizes)
      .composite(batch_norm)
      .saves(2)
      .assigns({1, 2});
  op("Standardise")
      .inputs({"x", "weight?", "bias?"})
      .composite(standardise)
      .saves(3)
      .gradient(standardise_gradient);
  op("StandardiseGroups")
      .inputs({"x", "weight?", "bias?"})
      .composite(standardise_groups)
      .saves(2)
      .gradient(standardise_groups_gradient);
  op("Normalize")
      .inputs({"x"})
      .doc("x divided by its p-norm along `axis`, or by eps if that is larger.")
      .settings("float p=2, int[] axis:axes=1, float eps=1e-12")
      .function("normalize")
      .batches(Batching::kAlongAxes)
      .composite([](const Tensors& x, const Attrs& attrs) {
        const Tensor norm =
            ops::norm(x[0], attr<double>(attrs, "p"), attr<Axes>(attrs, "axes"), true);
        return x[0] / ops::maximum(norm, attr<double>(attrs, "eps"));
      });
  // The gradient's nodes have the forward node's key, so they draw the same mask.
  op("Dropout")
      .inputs({"x"})
      .doc(
          "In training, zeroes each element with probability p and divides the rest by 1 - p. The "
          "mask depends on the seed and the step, and not on the layout.")
      .settings("float p=0.5, bool training=True")
      .function("dropout")
      .traits(kRandom | kDropsOut)
      .evaluates_to(0)
      .eliminates([](const Types&, const Attrs& attrs) {
        return attr<double>(attrs, "p") == 0 || !attr<bool>(attrs, "training") ? 0 : -1;
      })
      .composite(dropout)
      .gradient([](const Backward& b) { return dropout(b.grads, b.attrs); });
}

}  // namespace shardwright::internal
