// Losses. Each divides once, by a count over the whole batch.
#include "core/ops/losses.h"

#include <fmt/format.h>

#include <limits>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

const std::string& reduction_of(const Attrs& attrs) {
  return choice_in(attrs, "reduction", {"mean", "sum", "none"});
}

Shape row_shape(const Tensor& x) {
  const Shape shape = x.shape();
  if (shape.empty()) throw ValueError("the classes must be a last dimension");
  return {shape.begin(), shape.end() - 1};
}

// The classes of x[..., classes] that its rows should have: one for each, or probabilities.
class Targets {
 public:
  Targets(const Tensors& inputs, const Attrs& attrs)
      : x_(inputs[0]), given_(inputs[1]), attrs_(attrs) {
    require_float("the scores", x_.dtype());
    const Shape rows = row_shape(x_);
    if (is_soft() ? given_.shape() != x_.shape() : given_.shape() != rows) {
      throw ValueError(
          fmt::format("the targets are {}, but must be integers of shape {}, or floats of shape "
                      "{}. The classes are the last dimension.",
                      describe(TensorType{given_.dtype(), given_.shape()}), to_string(rows),
                      to_string(x_.shape())));
    }
    if (!is_soft()) require_integer("the targets", given_.dtype());
    if (is_soft() && ignored() >= 0) {
      throw ValueError(fmt::format(
          "ignore_index is {}, but has no effect on targets that are probabilities. Give integer "
          "targets, or set that class's probabilities to 0.",
          ignored()));
    }
    classes_ = x_.shape().back();
    column_ = is_soft() ? given_ : ops::expand_dims(given_, -1);
  }

  bool is_soft() const { return is_float(given_.dtype()); }
  int64_t classes() const { return classes_; }

  // `value` times each class's probability.
  Tensor weigh(const Tensor& value) const {
    if (is_soft()) return given_ * value;
    const DType dtype = given_.dtype() == DType::kInt32 ? DType::kInt32 : DType::kInt64;
    return ops::where(ops::equal(iota(x_, classes_, dtype), column_), value, 0);
  }

  Tensor unless_ignored(const Tensor& rows) const {
    if (is_soft()) return rows;
    const Attrs attrs = {{"other", ignored()}, {kIgnoredRowsAttr, true}};
    return ops::where(apply("EqualScalar", {column_}, attrs), 0, rows);
  }

  // It shares no node with the rest, so that the planner can take it over the whole batch first.
  Tensor divisor() const {
    const bool averages = reduction_of(attrs_) == "mean";
    if (!averages || is_soft()) {
      return scalar(x_, averages ? element_count(row_shape(x_)) : 1, x_.dtype());
    }
    return ops::maximum(ops::not_equal(given_, ignored()).sum(), 1).astype(x_.dtype());
  }

  // `losses` has a last dimension of 1. A target that is no class must not pass for a score of 0.
  Tensor reduce(Tensor losses, const Tensor& count) const {
    const double nan = std::numeric_limits<double>::quiet_NaN();
    if (!is_soft())
      losses = ops::where(column_ < 0, nan, ops::where(column_ < classes_, losses, nan));
    losses = unless_ignored(losses);
    return reduction_of(attrs_) == "none" ? losses.reshape(row_shape(x_)) : losses.sum() / count;
  }

 private:
  int64_t ignored() const { return attr<int64_t>(attrs_, "ignore_index"); }

  Tensor x_;
  Tensor given_;
  const Attrs& attrs_;
  int64_t classes_ = 0;
  Tensor column_;
};

Tensor row_sum(const Tensor& x) { return x.sum({-1}, true); }

double smoothing_of(const Attrs& attrs) {
  const auto share = attr<double>(attrs, "label_smoothing");
  if (share >= 0 && share <= 1) return share;
  throw ValueError(fmt::format("label_smoothing must be from 0 to 1, not {}", share));
}

// It is three reductions over the classes, so vocabulary parallelism needs no code of its own.
Tensors cross_entropy(const Tensors& inputs, const Attrs& attrs) {
  const Tensor& logits = inputs[0];
  const Targets targets(inputs, attrs);
  const Tensor count = targets.divisor();
  const Tensor top = logits.max({-1}, true);
  const Tensor total = row_sum(ops::exp(logits - top));
  const auto surprise = [&] { return ops::log(total) + (top - logits); };
  Tensor losses;
  if (targets.is_soft()) {
    losses = row_sum(targets.weigh(surprise()));
  } else {
    const Tensor picked = row_sum(targets.weigh(logits));
    losses = ops::log(total) + (top - picked);
  }
  if (const double share = smoothing_of(attrs); share > 0) {
    losses = losses * (1 - share) + surprise().mean({-1}, true) * share;
  }
  return {targets.reduce(losses, count), top, total, count};
}

Tensors cross_entropy_gradient(const Backward& b) {
  const Targets targets(b.inputs, b.attrs);
  const Tensor& top = b.outputs[1];
  const Tensor& total = b.outputs[2];
  const double share = smoothing_of(b.attrs);
  const Tensor weight = targets.unless_ignored(
      reduction_of(b.attrs) == "none" ? ops::expand_dims(b.dy(), -1) : b.dy() / b.outputs[3]);
  const Tensor given = share > 0 ? weight * (1 - share) : weight;
  const Tensor mass = targets.is_soft() ? given * row_sum(b.inputs[1]) + weight * share : weight;
  const Tensor by_softmax = ops::exp(b.x() - top) * (mass / total);
  Tensors grads = {by_softmax - targets.weigh(given)};
  if (share > 0) grads[0] = grads[0] - weight * (share / static_cast<double>(targets.classes()));
  if (b.needed[1]) grads.push_back(given * (ops::log(total) + (top - b.x())));
  return grads;
}

Tensor nll_loss(const Tensors& inputs, const Attrs& attrs) {
  const Targets targets(inputs, attrs);
  return targets.reduce(-row_sum(targets.weigh(inputs[0])), targets.divisor());
}

Ids class_ids(const Types& inputs, const Attrs& attrs) {
  return {1, 0, inputs[0].shape.back(), attr<int64_t>(attrs, "ignore_index")};
}

using Formula = Tensor (*)(const Tensor& x, const Tensor& target, const Attrs& attrs);

Tensor elementwise_loss(Formula formula, const Tensors& inputs, const Attrs& attrs) {
  const Shape shape = inputs[0].shape();
  if (shape != inputs[1].shape()) {
    throw ValueError(fmt::format("the shapes {} and {} must be equal", to_string(shape),
                                 to_string(inputs[1].shape())));
  }
  require_float("x", inputs[0].dtype());
  const Tensor target =
      is_float(inputs[1].dtype()) ? inputs[1] : inputs[1].astype(inputs[0].dtype());
  const Tensor losses = formula(inputs[0], target, attrs);
  if (attr<std::string>(attrs, "reduction") == "batchmean") {
    return losses.sum() / (shape.empty() ? 1 : shape[0]);
  }
  if (reduction_of(attrs) == "none") return losses;
  return reduction_of(attrs) == "mean" ? losses.mean() : losses.sum();
}

// Quadratic up to `knee`, and then a line of slope `knee`.
Tensor huber(const Tensor& error, double knee) {
  if (!(knee > 0)) throw ValueError(fmt::format("its threshold must be above 0, not {}", knee));
  const Tensor size = ops::abs(error);
  return ops::where(size < knee, ops::square(error) * 0.5, (size - knee / 2) * knee);
}

// log(x) and log(1 - x), each at least -100.
std::pair<Tensor, Tensor> bounded_logs(const Tensor& x) {
  return {ops::maximum(ops::log(x), -100), ops::maximum(ops::log1p(-x), -100)};
}

Tensor binary_cross_entropy(const Tensor& x, const Tensor& target, const Attrs& /*attrs*/) {
  const auto [log_yes, log_no] = bounded_logs(x);
  return (target - 1) * log_no - target * log_yes;
}

// As in PyTorch, the slope is that of the unbounded logarithms, up to 1e12. So a prediction that is
// exactly wrong still learns.
Tensors binary_cross_entropy_gradient(const Backward& b) {
  const Tensor& x = b.x();
  const Tensor target = converted(b.inputs[1], x.dtype());
  const auto& reduction = attr<std::string>(b.attrs, "reduction");
  const int64_t count = reduction == "mean"                        ? element_count(x.shape())
                        : reduction == "batchmean" && x.ndim() > 0 ? x.shape()[0]
                                                                   : 1;
  const Tensor weight = b.dy() / count;
  // Mixed precision rounds a sigmoid to 1 long before its slope vanishes, which must not then be
  // multiplied by 1e12. Such a 1 stands for anything down to half a step of bfloat16 below it.
  const Ir& ir = *TensorAccess::ir(x);
  const Node& maker = ir.producer(TensorAccess::value(x));
  const bool was_rounded =
      maker.op->is(kCasts) && ir.type(maker.inputs[0]).dtype == DType::kBFloat16;
  const Tensor rest = was_rounded ? ops::maximum(1 - x, 0x1p-9) : 1 - x;
  // PyTorch holds this bound as a float32.
  Tensors grads = {weight * (x - target) / ops::maximum(rest * x, double{1e-12F})};
  if (b.needed[1]) {
    const auto [log_yes, log_no] = bounded_logs(x);
    grads.push_back(weight * (log_no - log_yes));
  }
  return grads;
}

Tensor divergence(const Tensor& x, const Tensor& target, const Attrs& attrs) {
  if (attr<bool>(attrs, "log_target")) return ops::exp(target) * (target - x);
  return target * (ops::log(ops::where(ops::equal(target, 0), 1, target)) - x);
}

void declare_elementwise_losses(OpList& op) {
  using T = const Tensor&;
  const auto loss = [&](const char* name, const char* function, const char* doc, Formula formula,
                        const std::string& more_settings = "") -> Op& {
    return op(name)
        .inputs({"x", "target"})
        .doc(doc)
        .settings("str reduction='mean'" + more_settings)
        .function(function)
        .traits(kWide)
        .composite([formula](const Tensors& x, const Attrs& attrs) {
          return elementwise_loss(formula, x, attrs);
        });
  };
  loss("MseLoss", "mse_loss", "(x - target) squared.",
       [](T x, T target, const Attrs&) { return ops::square(x - target); });
  loss("L1Loss", "l1_loss", "abs(x - target).",
       [](T x, T target, const Attrs&) { return ops::abs(x - target); });
  loss(
      "HuberLoss", "huber_loss", "Half the squared error up to delta, and linear past it.",
      [](T x, T target, const Attrs& attrs) {
        return huber(x - target, attr<double>(attrs, "delta"));
      },
      ", float delta=1.0");
  loss(
      "SmoothL1Loss", "smooth_l1_loss", "HuberLoss at beta, divided by beta.",
      [](T x, T target, const Attrs& attrs) {
        const auto beta = attr<double>(attrs, "beta");
        return beta == 0 ? ops::abs(x - target) : huber(x - target, beta) / beta;
      },
      ", float beta=1.0");
  loss("BinaryCrossEntropy", "binary_cross_entropy",
       "Of probabilities x. Each logarithm is at least -100.", binary_cross_entropy)
      .batches(Batching::kLoss)
      .gradient(binary_cross_entropy_gradient);
  loss("BCEWithLogitsLoss", "binary_cross_entropy_with_logits",
       "BinaryCrossEntropy of sigmoid(x), with no overflow.",
       [](T x, T target, const Attrs&) { return (1 - target) * x - ops::log_sigmoid(x); });
  loss("KLDivLoss", "kl_div",
       "target * (log(target) - x), of log-probabilities x. 'batchmean' divides the sum by the "
       "first dimension.",
       divergence, ", bool log_target=False");
}

}  // namespace

void declare_losses(OpList& op) {
  op("CrossEntropy")
      .inputs({"logits", "targets"})
      .doc(
          "-log(softmax(logits)) at each target, with the classes last. Float targets are "
          "probabilities. `reduction` is 'mean', 'sum' or 'none', as in every loss. The mean is "
          "over the targets that are not ignore_index, and is 0 if there are none.")
      .settings("int ignore_index=-100, str reduction='mean', float label_smoothing=0.0")
      .function("cross_entropy")
      .traits(kWide | kFusesWithGradient)
      .batches(Batching::kLoss)
      .takes_ids(class_ids)
      .composite(cross_entropy)
      .saves(3)
      .gradient(cross_entropy_gradient);
  op("NLLLoss")
      .inputs({"x", "targets"})
      .doc("CrossEntropy for scores that are already log-probabilities.")
      .settings("int ignore_index=-100, str reduction='mean'")
      .function("nll_loss")
      .traits(kWide)
      .takes_ids(class_ids)
      .composite(nll_loss);
  declare_elementwise_losses(op);
  // The planner's loop over chunks of a loss's rows; see parallel/chunking/row_loop.h. It may hold
  // collectives, so it keeps its place among them.
  op("RowLoop").inputs({"x..."}).traits(kTransfers);
}

}  // namespace shardwright::internal
