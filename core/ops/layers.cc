// Norms, losses and dropout: compositions of other ops, with gradients of their own.
#include <fmt/format.h>

#include <limits>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

Tensor row_mean(const Tensor& x) { return x.mean({-1}, true); }

void check_norm(const Tensors& inputs) {
  require_float("x", inputs[0].dtype());
  const Shape shape = inputs[0].shape();
  for (size_t i = 1; i < inputs.size(); ++i) {
    if (shape.empty() || inputs[i].shape() != Shape{shape.back()}) {
      throw ValueError(fmt::format(
          "input {} has shape {}, but must be one dimension, the last of x, which has shape {}", i,
          to_string(inputs[i].shape()), to_string(shape)));
    }
  }
}

Tensors layer_norm(const Tensors& x, const Attrs& attrs) {
  check_norm(x);
  const Tensor mean = row_mean(x[0]);
  const Tensor centred = x[0] - mean;
  const Tensor scale = ops::rsqrt(row_mean(ops::square(centred)) + attr<double>(attrs, "eps"));
  return {centred * scale * x[1] + x[2], mean, scale};
}

Tensors layer_norm_gradient(const Backward& b) {
  const Tensor& scale = b.outputs[2];
  const Tensor normed = (b.x() - b.outputs[1]) * scale;
  const Tensor grad = b.dy() * b.inputs[1];
  const Tensor shift = row_mean(grad);
  const Tensor slope = row_mean(grad * normed);
  return {(grad - shift - normed * slope) * scale, unbroadcast(b.dy() * normed, b.inputs[1]),
          unbroadcast(b.dy(), b.inputs[2])};
}

Tensors rms_norm(const Tensors& x, const Attrs& attrs) {
  check_norm(x);
  const Tensor scale = ops::rsqrt(row_mean(ops::square(x[0])) + attr<double>(attrs, "eps"));
  return {x[0] * scale * x[1], scale};
}

Tensors rms_norm_gradient(const Backward& b) {
  const Tensor& scale = b.outputs[1];
  const Tensor normed = b.x() * scale;
  const Tensor grad = b.dy() * b.inputs[1];
  return {(grad - normed * row_mean(grad * normed)) * scale,
          unbroadcast(b.dy() * normed, b.inputs[1])};
}

Tensors softmax(const Tensors& x, const Attrs& attrs) {
  require_float("x", x[0].dtype());
  const Axes axes = {attr<int64_t>(attrs, "axis")};
  const Tensor weights = ops::exp(x[0] - x[0].max(axes, true));
  return {weights / weights.sum(axes, true)};
}

// The targets with a last dimension of 1, so that they broadcast against the logits.
Tensor target_column(const Tensors& inputs) {
  Shape shape = inputs[0].shape();
  if (shape.empty() || inputs[1].shape() != Shape(shape.begin(), shape.end() - 1)) {
    throw ValueError(fmt::format(
        "the targets have shape {}, but must have that of the logits, {}, without its last "
        "dimension, which is the classes",
        to_string(inputs[1].shape()), to_string(shape)));
  }
  shape.back() = 1;
  return inputs[1].reshape(shape);
}

Tensor is_target(const Tensor& logits, const Tensor& targets) {
  return ops::equal(iota(logits, logits.shape().back(), targets.dtype()), targets);
}

// Three reductions over the classes, so that cutting those needs no code of its own. The count of
// targets shares no node with the rest, so that the planner can take it over the whole batch first.
Tensors cross_entropy(const Tensors& inputs, const Attrs& attrs) {
  const Tensor& logits = inputs[0];
  require_float("the logits", logits.dtype());
  require_integer("the targets", inputs[1].dtype());
  const auto ignored = attr<int64_t>(attrs, "ignore_index");
  const Tensor targets = target_column(inputs);
  const Tensor count =
      ops::maximum(ops::not_equal(inputs[1], ignored).sum(), 1).astype(logits.dtype());
  const Tensor top = logits.max({-1}, true);
  const Tensor total = ops::exp(logits - top).sum({-1}, true);
  const Tensor picked = ops::where(is_target(logits, targets), logits, 0).sum({-1}, true);
  // A target that is no class must not pass for a logit of 0.
  const double nan = std::numeric_limits<double>::quiet_NaN();
  Tensor losses = ops::log(total) + (top - picked);
  losses = ops::where(targets < 0, nan, ops::where(targets < logits.shape().back(), losses, nan));
  return {ops::where(ops::equal(targets, ignored), 0, losses).sum() / count, top, total, count};
}

Tensors cross_entropy_gradient(const Backward& b) {
  const Tensor targets = target_column(b.inputs);
  const Tensor ignored = ops::equal(targets, attr<int64_t>(b.attrs, "ignore_index"));
  const Tensor weight = ops::where(ignored, 0, b.dy() / b.outputs[3]);
  const Tensor spread = ops::exp(b.x() - b.outputs[1]) * (weight / b.outputs[2]);
  return {spread - ops::where(is_target(b.x(), targets), weight, 0), Tensor()};
}

Tensors mse_loss(const Tensors& x, const Attrs& /*attrs*/) {
  if (x[0].shape() != x[1].shape()) {
    throw ValueError(fmt::format("the shapes {} and {} must be equal", to_string(x[0].shape()),
                                 to_string(x[1].shape())));
  }
  return {ops::square(x[0] - x[1]).mean()};
}

Tensors dropout(const Tensors& x, const Attrs& attrs) {
  require_float("x", x[0].dtype());
  const auto p = attr<double>(attrs, "p");
  if (!(p >= 0 && p <= 1)) throw ValueError(fmt::format("p must be from 0 to 1, not {}", p));
  const Tensor draw = apply("Random", {step_of(TensorAccess::ir(x[0]))}, {{"shape", x[0].shape()}});
  return {ops::where(draw < p, 0, x[0] * (p < 1 ? 1 / (1 - p) : 0))};
}

}  // namespace

void declare_layers(OpList& op) {
  op("LayerNorm")
      .inputs({"x", "weight", "bias"})
      .composite(layer_norm)
      .saves(2)
      .gradient(layer_norm_gradient);

  op("RmsNorm").inputs({"x", "weight"}).composite(rms_norm).saves(1).gradient(rms_norm_gradient);

  op("Softmax").inputs({"x"}).composite(softmax).gradient([](const Backward& b) {
    const Axes axes = {attr<int64_t>(b.attrs, "axis")};
    return Tensors{b.y() * (b.dy() - (b.dy() * b.y()).sum(axes, true))};
  });

  op("CrossEntropy")
      .inputs({"logits", "targets"})
      .traits(kWide)
      .composite(cross_entropy)
      .saves(3)
      .gradient(cross_entropy_gradient);

  op("MseLoss")
      .inputs({"x", "target"})
      .traits(kWide)
      .composite(mse_loss)
      .gradient([](const Backward& b) {
        const Tensor grad = (b.x() - b.inputs[1]) * (b.dy() * 2 / element_count(b.x().shape()));
        return Tensors{grad, -grad};
      });

  // The gradient's nodes have the forward node's key, so they draw the same mask.
  op("Dropout")
      .inputs({"x"})
      .traits(kRandom | kTrainingOnly)
      .composite(dropout)
      .gradient([](const Backward& b) { return dropout(b.grads, b.attrs); });
}

}  // namespace shardwright::internal
