// Softmax, norms, dropout and losses.
#pragma once

#include <string>

#include "core/graph/primitive.h"

namespace shardwright::ops {

struct Softmax : Primitive {
  explicit Softmax(int64_t axis = -1) : Primitive("Softmax", {{"axis", axis}}) {}
};
inline Tensor softmax(const Operand& x, int64_t axis = -1) { return Softmax(axis)(x); }

struct LogSoftmax : Primitive {
  explicit LogSoftmax(int64_t axis = -1) : Primitive("LogSoftmax", {{"axis", axis}}) {}
};
inline Tensor log_softmax(const Operand& x, int64_t axis = -1) { return LogSoftmax(axis)(x); }

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
// `reduction` is "mean", "sum" or "none".
#define SHARDWRIGHT_LOSS(Class, function)                         \
  struct Class : Primitive {                                      \
    explicit Class(const std::string& reduction = "mean")         \
        : Primitive(#Class, {{"reduction", reduction}}) {}        \
  };                                                              \
  inline Tensor function(const Operand& x, const Operand& target, \
                         const std::string& reduction = "mean") { \
    return Class(reduction)(x, target);                           \
  }
#define SHARDWRIGHT_LOSS_WITH(Class, function, Type, setting, fallback)                    \
  struct Class : Primitive {                                                               \
    explicit Class(const std::string& reduction = "mean", Type setting = fallback)         \
        : Primitive(#Class, {{"reduction", reduction}, {#setting, setting}}) {}            \
  };                                                                                       \
  inline Tensor function(const Operand& x, const Operand& target,                          \
                         const std::string& reduction = "mean", Type setting = fallback) { \
    return Class(reduction, setting)(x, target);                                           \
  }
// NOLINTEND(bugprone-macro-parentheses)

// The weight, or the weight and the bias, of each norm may be left out.
struct LayerNorm : Primitive {
  explicit LayerNorm(double eps = 1e-5, const Shape& normalized_shape = {})
      : Primitive("LayerNorm", {{"eps", eps}, {"normalized_shape", normalized_shape}}) {}
};
inline Tensor layer_norm(const Operand& x, const Operand& weight, const Operand& bias,
                         double eps = 1e-5) {
  return LayerNorm(eps)(x, weight, bias);
}

struct RmsNorm : Primitive {
  explicit RmsNorm(double eps = 1e-5, const Shape& normalized_shape = {})
      : Primitive("RmsNorm", {{"eps", eps}, {"normalized_shape", normalized_shape}}) {}
};
inline Tensor rms_norm(const Operand& x, const Operand& weight, double eps = 1e-5) {
  return RmsNorm(eps)(x, weight);
}

struct GroupNorm : Primitive {
  explicit GroupNorm(int64_t num_groups, double eps = 1e-5)
      : Primitive("GroupNorm", {{"num_groups", num_groups}, {"eps", eps}}) {}
};
inline Tensor group_norm(const Operand& x, int64_t num_groups, const Operand& weight,
                         const Operand& bias, double eps = 1e-5) {
  return GroupNorm(num_groups, eps)(x, weight, bias);
}

struct BatchNorm : Primitive {
  explicit BatchNorm(bool training = true, double momentum = 0.1, double eps = 1e-5)
      : Primitive("BatchNorm", {{"training", training}, {"momentum", momentum}, {"eps", eps}}) {}
};
inline Tensor batch_norm(const Operand& x, const Operand& running_mean, const Operand& running_var,
                         const Operand& weight, const Operand& bias, bool training = true,
                         double momentum = 0.1, double eps = 1e-5) {
  return BatchNorm(training, momentum, eps).apply({x, running_mean, running_var, weight, bias})[0];
}

// x divided by its p-norm along `axis`, or by `eps` if that is larger.
struct Normalize : Primitive {
  explicit Normalize(double p = 2, int64_t axis = 1, double eps = 1e-12)
      : Primitive("Normalize", {{"p", p}, {"axes", Axes{axis}}, {"eps", eps}}) {}
};
inline Tensor normalize(const Operand& x, double p = 2, int64_t axis = 1, double eps = 1e-12) {
  return Normalize(p, axis, eps)(x);
}

// Zeroes each element with probability `p`, anew in each step, and divides the rest by 1 - p.
struct Dropout : Primitive {
  explicit Dropout(double p = 0.5) : Primitive("Dropout", {{"p", p}}) {}
};
inline Tensor dropout(const Operand& x, double p = 0.5) { return Dropout(p)(x); }

// (logits[..., classes], targets[...]). The mean is over the targets that are not `ignore_index`,
// and is 0 if there are none. Float targets have the logits' shape, and are probabilities.
struct CrossEntropy : Primitive {
  explicit CrossEntropy(int64_t ignore_index = -100, const std::string& reduction = "mean",
                        double label_smoothing = 0)
      : Primitive("CrossEntropy", {{"ignore_index", ignore_index},
                                   {"reduction", reduction},
                                   {"label_smoothing", label_smoothing}}) {}
};
inline Tensor cross_entropy(const Operand& logits, const Operand& targets,
                            int64_t ignore_index = -100, const std::string& reduction = "mean",
                            double label_smoothing = 0) {
  return CrossEntropy(ignore_index, reduction, label_smoothing)(logits, targets);
}

// CrossEntropy for scores that are already log-probabilities.
struct NLLLoss : Primitive {
  explicit NLLLoss(int64_t ignore_index = -100, const std::string& reduction = "mean")
      : Primitive("NLLLoss", {{"ignore_index", ignore_index}, {"reduction", reduction}}) {}
};
inline Tensor nll_loss(const Operand& x, const Operand& targets, int64_t ignore_index = -100,
                       const std::string& reduction = "mean") {
  return NLLLoss(ignore_index, reduction)(x, targets);
}

SHARDWRIGHT_LOSS(MseLoss, mse_loss)
SHARDWRIGHT_LOSS(L1Loss, l1_loss)
SHARDWRIGHT_LOSS(BinaryCrossEntropy, binary_cross_entropy)
SHARDWRIGHT_LOSS(BCEWithLogitsLoss, binary_cross_entropy_with_logits)
SHARDWRIGHT_LOSS_WITH(HuberLoss, huber_loss, double, delta, 1)
SHARDWRIGHT_LOSS_WITH(SmoothL1Loss, smooth_l1_loss, double, beta, 1)
// Its reduction may also be "batchmean".
SHARDWRIGHT_LOSS_WITH(KLDivLoss, kl_div, bool, log_target, false)

#undef SHARDWRIGHT_LOSS
#undef SHARDWRIGHT_LOSS_WITH

}  // namespace shardwright::ops
