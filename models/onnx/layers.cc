// Matmuls, softmax, norms, dropout and losses.
#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

Tensor scaled(const Tensor& x, double by) { return by == 1 ? x : x * by; }

Tensor gemm(Use& n) {
  n.ignore("broadcast");
  const Tensor y =
      scaled(ops::MatMul(n.flag("transA"), n.flag("transB"))(n[0], n[1]), n.real("alpha"));
  return n.real("beta") != 0 && n.has(2) ? y + scaled(n[2], n.real("beta")) : y;
}

// Before opset 13, it goes over all the dimensions from `axis` on.
Tensor along_rows(Use& n, Tensor (*function)(const Operand&, int64_t)) {
  const int64_t axis = n.axis(n[0].ndim());
  if (n.opset >= 13 || axis + 1 == n[0].ndim()) return function(n[0], axis);
  return function(ops::flatten(n[0], axis), axis).reshape(n[0].shape());
}

Tensor hardmax(const Operand& given, int64_t axis) {
  const auto& x = std::get<Tensor>(given.value);
  return ops::equal(x.argmax(axis, true), along_axis(iota(x, x.shape()[axis]), axis, x));
}

// LayerNorm or RmsNorm. It takes in the scale and the bias, unless they broadcast.
template <typename Norm>
Tensor normed(Use& n) {
  n.ignore("stash_type");
  const Shape shape = n[0].shape();
  const Shape last(shape.begin() + n.axis(shape.size()), shape.end());
  const Norm norm(n.real("epsilon"), last);
  if (n[1].shape() == last && !n.has(2)) return norm(n[0], n[1]);
  if (n[1].shape() == last && n[2].shape() == last) return norm(n[0], n[1], n[2]);
  return n.has(2) ? norm(n[0]) * n[1] + n[2] : norm(n[0]) * n[1];
}

Tensors layer_norm(Use& n) {
  if (n.wanted.size() == 1) return {normed<ops::LayerNorm>(n)};
  const Axes axes = axes_from(n.axis(n[0].ndim()), n[0]);
  const Tensor x = converted(n[0], dtype_numbered(n.integer("stash_type")));
  const Tensor mean = x.mean(axes, true);
  const Tensor scale = ops::rsqrt(ops::var(x, axes, true, 0) + n.real("epsilon"));
  return {normed<ops::LayerNorm>(n), mean, scale};
}

Tensor group_norm(Use& n) {
  n.ignore("stash_type");
  const int64_t groups = checked_count("num_groups", n.integer("num_groups"), 1);
  // Before opset 21, the scale and the bias have a number for each group.
  const auto by_channel = [&](const Tensor& x) {
    return n.opset >= 21
               ? x
               : ops::repeat_interleave(x, n[0].shape()[axes_from(1, n[0])[0]] / groups, 0);
  };
  return ops::group_norm(n[0], groups, by_channel(n[1]), by_channel(n[2]), n.real("epsilon"));
}

Tensors batch_norm(Use& n) {
  require(n.get<int64_t>("spatial", 1) != 0, "statistics for each element are not supported");
  const bool training = n.has("training_mode") ? n.flag("training_mode")
                        : n.has("is_test")     ? !n.flag("is_test") && n.wanted.size() > 1
                                               : n.wanted.size() > 1;
  const double change = 1 - n.real("momentum");
  const double epsilon = n.real("epsilon");
  const auto is_buffer = [](const Tensor& x) {
    return TensorAccess::ir(x)->producer(TensorAccess::value(x)).op->name == "Buffer";
  };
  if (is_buffer(n[3]) && is_buffer(n[4])) {
    // ONNX keeps a biased variance, but PyTorch's statistics go on as they began.
    const Attrs attrs = {{"training", training},
                         {"momentum", change},
                         {"eps", epsilon},
                         {"unbiased", n.is_from_pytorch}};
    return {PrimitiveAccess::make("BatchNorm", attrs).apply({n[0], n[3], n[4], n[1], n[2]})[0],
            n[3], n[4]};
  }
  Axes axes = axes_from(1, n[0]);
  axes[0] = 0;
  const Tensor mean = training ? n[0].mean(axes) : n[3].detach();
  const Tensor variance = training ? ops::var(n[0], axes, false, 0) : n[4].detach();
  const auto column = [&](const Tensor& x) { return along_axis(x, 1, n[0]); };
  const Tensors running = {n[3] + (mean - n[3]) * change, n[4] + (variance - n[4]) * change};
  return {(n[0] - column(mean)) * column(ops::rsqrt(variance + epsilon) * n[1]) + column(n[2]),
          running[0], running[1]};
}

Tensor local_response_norm(Use& n) {
  const int64_t size = checked_count("size", n.integer("size"), 1);
  const Shape shape = n[0].shape();
  const Tensor x = converted(n[0], widen(n[0].dtype()));
  const Tensor squares = ops::square(x).reshape({shape[0], 1, shape[axes_from(1, x)[0]], -1});
  const Tensor mean = ops::AvgPool({size, 1}, {{1}, {(size - 1) / 2, 0, size / 2, 0}})(squares);
  const Tensor base = n.real("bias") + n.real("alpha") * mean.reshape(shape);
  return converted(x / ops::pow(base, n.real("beta")), n[0].dtype());
}

Tensors dropout(Use& n) {
  n.ignore("seed");
  const double ratio = n.get("ratio", 0.5);
  const bool training = n.has("is_test") ? !n.flag("is_test") : n.has(2) && n.integer(2) != 0;
  const ops::Dropout drop(!training ? 0 : n.has(1) ? n.number(1).get(0) : ratio);
  if (!n.wants(1)) return {drop(n[0])};
  const Tensor scaled_mask = drop(ops::ones_like(n[0]));
  return {n[0] * scaled_mask, scaled_mask > 0};
}

// Of log-probabilities [batch, classes, ...].
Tensor likelihood_loss(Use& n, const Tensor& x) {
  const std::string reduction = n.choice("reduction", {"mean", "sum", "none"});
  const Tensor counts = ops::not_equal(n[1], n.get<int64_t>("ignore_index", INT64_MIN));
  const Tensor targets = ops::where(counts, n[1], 0);
  Tensor weights = converted(counts, x.dtype());
  if (n.has(2)) weights = weights * ops::gather(n[2], targets);
  Axes order = axes_from(1, x);
  order[0] = 0;
  order.push_back(1);
  const Tensor losses =
      ops::nll_loss(x.transpose(order), n[1], n.get<int64_t>("ignore_index", INT64_MIN), "none") *
      weights;
  if (reduction == "none") return losses;
  return reduction == "sum" ? losses.sum() : losses.sum() / weights.sum();
}

}  // namespace

void declare_layers(Operators& add) {
  add("MatMul", [](Use& n) { return ops::matmul(n[0], n[1]); });
  add("Gemm", gemm);
  add("Einsum", [](Use& n) { return ops::einsum(n.get<std::string>("equation"), n.inputs); });
  add("Softmax", [](Use& n) { return along_rows(n, ops::softmax); });
  add("LogSoftmax", [](Use& n) { return along_rows(n, ops::log_softmax); });
  add("Hardmax", [](Use& n) { return along_rows(n, hardmax); });
  add("LayerNormalization", layer_norm);
  add("RMSNormalization", normed<ops::RmsNorm>);
  add("GroupNormalization", group_norm);
  add("InstanceNormalization", [](Use& n) {
    return ops::group_norm(n[0], element_count(n[1].shape()), n[1], n[2], n.real("epsilon"));
  });
  add("BatchNormalization", batch_norm);
  add("LRN", local_response_norm);
  add("LpNormalization", [](Use& n) {
    const Tensor norm =
        ops::norm(n[0], static_cast<double>(n.integer("p")), {n.integer("axis")}, true);
    return n[0] / ops::where(norm > 0, norm, 1);
  });
  add("MeanVarianceNormalization", [](Use& n) {
    const auto axes = n.get<Shape>("axes");
    return (n[0] - n[0].mean(axes, true)) /
           (ops::std(n[0], axes, true, 0) + n.get("epsilon", 1e-9));
  });
  add("Dropout", dropout);
  add("NegativeLogLikelihoodLoss", [](Use& n) { return likelihood_loss(n, n[0]); });
  add("SoftmaxCrossEntropyLoss", [](Use& n) {
    const Tensor x = ops::log_softmax(n[0], 1);
    return Tensors{likelihood_loss(n, x), x};
  });
}

}  // namespace shardwright::internal::onnx
