// The ops, each as a class that can be marked and as a function. Classes follow MindSpore, and
// functions NumPy and PyTorch. What each computes is declared once, under core/ops/.
#pragma once

#include <string>
#include <vector>

#include "core/primitive.h"

namespace shardwright::ops {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define SHARDWRIGHT_CLASS(Class)   \
  struct Class : Primitive {       \
    Class() : Primitive(#Class) {} \
  }
#define SHARDWRIGHT_UNARY(Class, function) \
  SHARDWRIGHT_CLASS(Class);                \
  inline Tensor function(const Operand& x) { return Class()(x); }
#define SHARDWRIGHT_BINARY(Class, function) \
  SHARDWRIGHT_CLASS(Class);                 \
  inline Tensor function(const Operand& a, const Operand& b) { return Class()(a, b); }
#define SHARDWRIGHT_REDUCTION(Class, function)                                             \
  struct Class : Primitive {                                                               \
    explicit Class(const Axes& axes = {}, bool keepdims = false)                           \
        : Primitive(#Class, {{"axes", axes}, {"keepdims", keepdims}}) {}                   \
  };                                                                                       \
  inline Tensor function(const Operand& x, const Axes& axes = {}, bool keepdims = false) { \
    return Class(axes, keepdims)(x);                                                       \
  }
// NOLINTEND(bugprone-macro-parentheses)

SHARDWRIGHT_UNARY(Identity, identity)
SHARDWRIGHT_UNARY(Neg, negative)
SHARDWRIGHT_UNARY(Abs, abs)
SHARDWRIGHT_UNARY(Square, square)
SHARDWRIGHT_UNARY(Sqrt, sqrt)
SHARDWRIGHT_UNARY(Rsqrt, rsqrt)
SHARDWRIGHT_UNARY(Exp, exp)
SHARDWRIGHT_UNARY(Log, log)
SHARDWRIGHT_UNARY(Sin, sin)
SHARDWRIGHT_UNARY(Cos, cos)
SHARDWRIGHT_UNARY(Erf, erf)
SHARDWRIGHT_UNARY(Tanh, tanh)
SHARDWRIGHT_UNARY(Sigmoid, sigmoid)
SHARDWRIGHT_UNARY(ReLU, relu)
SHARDWRIGHT_UNARY(SiLU, silu)

SHARDWRIGHT_BINARY(Add, add)
SHARDWRIGHT_BINARY(Sub, subtract)
SHARDWRIGHT_BINARY(Mul, multiply)
SHARDWRIGHT_BINARY(Div, divide)
SHARDWRIGHT_BINARY(Pow, pow)
SHARDWRIGHT_BINARY(Maximum, maximum)
SHARDWRIGHT_BINARY(Minimum, minimum)
SHARDWRIGHT_BINARY(Equal, equal)
SHARDWRIGHT_BINARY(NotEqual, not_equal)
SHARDWRIGHT_BINARY(Less, less)
SHARDWRIGHT_BINARY(LessEqual, less_equal)
SHARDWRIGHT_BINARY(Greater, greater)
SHARDWRIGHT_BINARY(GreaterEqual, greater_equal)
// The mean of the squared differences.
SHARDWRIGHT_BINARY(MseLoss, mse_loss)

SHARDWRIGHT_REDUCTION(ReduceSum, sum)
SHARDWRIGHT_REDUCTION(ReduceMean, mean)
SHARDWRIGHT_REDUCTION(ReduceMax, max)
SHARDWRIGHT_REDUCTION(ReduceMin, min)

SHARDWRIGHT_CLASS(Select);
inline Tensor where(const Operand& condition, const Operand& a, const Operand& b) {
  return Select()(condition, a, b);
}

// `approximate` is "tanh" or "none". The class has MindSpore's default, the function PyTorch's.
struct GeLU : Primitive {
  explicit GeLU(const std::string& approximate = "tanh")
      : Primitive("GeLU", {{"approximate", approximate}}) {}
};
inline Tensor gelu(const Operand& x, const std::string& approximate = "none") {
  return GeLU(approximate)(x);
}

struct Cast : Primitive {
  explicit Cast(DType dtype) : Primitive("Cast", {{"dtype", dtype}}) {}
};
inline Tensor cast(const Operand& x, DType dtype) { return Cast(dtype)(x); }

struct Reshape : Primitive {
  explicit Reshape(const Shape& shape) : Primitive("Reshape", {{"shape", shape}}) {}
};
inline Tensor reshape(const Operand& x, const Shape& shape) { return Reshape(shape)(x); }

struct Transpose : Primitive {
  explicit Transpose(const std::vector<int64_t>& order = {})
      : Primitive("Transpose", {{"order", order}}) {}
};
inline Tensor transpose(const Operand& x, const std::vector<int64_t>& order = {}) {
  return Transpose(order)(x);
}

struct BroadcastTo : Primitive {
  explicit BroadcastTo(const Shape& shape) : Primitive("BroadcastTo", {{"shape", shape}}) {}
};
inline Tensor broadcast_to(const Operand& x, const Shape& shape) { return BroadcastTo(shape)(x); }

// `length` elements along `axis`, from `start` on.
struct Narrow : Primitive {
  Narrow(int64_t axis, int64_t start, int64_t length)
      : Primitive("Narrow", {{"axis", axis}, {"start", start}, {"length", length}}) {}
};
inline Tensor narrow(const Operand& x, int64_t axis, int64_t start, int64_t length) {
  return Narrow(axis, start, length)(x);
}

// `output_num` equal parts along `axis`; `apply` gives them all.
struct Split : Primitive {
  Split(int64_t axis, int64_t output_num)
      : Primitive("Split", {{"axis", axis}, {"output_num", output_num}}) {}
};
inline std::vector<Tensor> split(const Operand& x, int64_t sections, int64_t axis = 0) {
  return Split(axis, sections).apply({x});
}

struct Concat : Primitive {
  explicit Concat(int64_t axis = 0) : Primitive("Concat", {{"axis", axis}}) {}
};
inline Tensor concat(const std::vector<Tensor>& parts, int64_t axis = 0, Location at = Location()) {
  std::vector<Operand> inputs;
  inputs.reserve(parts.size());
  for (const Tensor& part : parts) inputs.emplace_back(part, at);
  return Concat(axis).apply(inputs)[0];
}

// As NumPy's matmul: leading dimensions broadcast. A transpose swaps an input's last two.
struct MatMul : Primitive {
  explicit MatMul(bool transpose_a = false, bool transpose_b = false)
      : Primitive("MatMul", {{"transpose_a", transpose_a}, {"transpose_b", transpose_b}}) {}
};
inline Tensor matmul(const Operand& a, const Operand& b) { return MatMul()(a, b); }

// (table, ids): the slices of `table` along `axis` that `ids` name.
struct Gather : Primitive {
  explicit Gather(int64_t axis = 0) : Primitive("Gather", {{"axis", axis}}) {}
};
inline Tensor embedding(const Operand& ids, const Operand& table) { return Gather()(table, ids); }

struct Softmax : Primitive {
  explicit Softmax(int64_t axis = -1) : Primitive("Softmax", {{"axis", axis}}) {}
};
inline Tensor softmax(const Operand& x, int64_t axis = -1) { return Softmax(axis)(x); }

// (x, weight, bias), over the last dimension.
struct LayerNorm : Primitive {
  explicit LayerNorm(double eps = 1e-5) : Primitive("LayerNorm", {{"eps", eps}}) {}
};
inline Tensor layer_norm(const Operand& x, const Operand& weight, const Operand& bias,
                         double eps = 1e-5) {
  return LayerNorm(eps)(x, weight, bias);
}

// (x, weight), over the last dimension.
struct RmsNorm : Primitive {
  explicit RmsNorm(double eps = 1e-5) : Primitive("RmsNorm", {{"eps", eps}}) {}
};
inline Tensor rms_norm(const Operand& x, const Operand& weight, double eps = 1e-5) {
  return RmsNorm(eps)(x, weight);
}

// (logits[..., classes], targets[...]): the mean over the targets that are not `ignore_index`, or 0
// if there are none.
struct CrossEntropy : Primitive {
  explicit CrossEntropy(int64_t ignore_index = -100)
      : Primitive("CrossEntropy", {{"ignore_index", ignore_index}}) {}
};
inline Tensor cross_entropy(const Operand& logits, const Operand& targets,
                            int64_t ignore_index = -100) {
  return CrossEntropy(ignore_index)(logits, targets);
}

// Zeroes each element with probability `p`, anew in each step, and divides the rest by 1 - p.
struct Dropout : Primitive {
  explicit Dropout(double p = 0.5) : Primitive("Dropout", {{"p", p}}) {}
};
inline Tensor dropout(const Operand& x, double p = 0.5) { return Dropout(p)(x); }

// (x[batch, seq, heads, size], cos[seq, size / 2], sin[seq, size / 2]): turns the pair of elements
// j and j + size / 2 of each head. The tables get no gradient.
SHARDWRIGHT_CLASS(Rotary);
inline Tensor rotary(const Operand& x, const Operand& cos, const Operand& sin) {
  return Rotary()(x, cos, sin);
}

// (q[batch, seq, heads, size], k and v [batch, keys, kv_heads, size]) -> q's shape. `kv_heads`
// divides `heads`. A `scale` of 0 means 1 / sqrt(size).
struct Attention : Primitive {
  explicit Attention(bool causal = false, double scale = 0)
      : Primitive("Attention", {{"causal", causal}, {"scale", scale}}) {}
};
inline Tensor attention(const Operand& q, const Operand& k, const Operand& v, bool causal = false,
                        double scale = 0) {
  return Attention(causal, scale)(q, k, v);
}

#undef SHARDWRIGHT_CLASS
#undef SHARDWRIGHT_UNARY
#undef SHARDWRIGHT_BINARY
#undef SHARDWRIGHT_REDUCTION

}  // namespace shardwright::ops
