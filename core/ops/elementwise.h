// The ops that work element by element. Their inputs broadcast as in NumPy.
#pragma once

#include <optional>
#include <string>

#include "core/graph/primitive.h"

namespace shardwright::internal {

// An operand that must be a number, as an attribute. A tensor is a TypeError.
Attr number_of(const Operand& number);
std::vector<Operand> operands_of(const std::vector<Tensor>& tensors, Location at);

// Applies op `name` to two tensors, its scalar form to a tensor and a number, or the scalar form of
// `reflected` to a number and a tensor.
Tensor apply_overload(std::string_view name, std::string_view reflected, const Operand& a,
                      const Operand& b);

}  // namespace shardwright::internal

namespace shardwright::ops {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define SHARDWRIGHT_CLASS(Class)   \
  struct Class : Primitive {       \
    Class() : Primitive(#Class) {} \
  };
#define SHARDWRIGHT_UNARY(Class, function) \
  SHARDWRIGHT_CLASS(Class)                 \
  inline Tensor function(const Operand& x) { return Class()(x); }
// The number is given to the constructor, or after the tensor at the call.
#define SHARDWRIGHT_SCALAR(Class)                                       \
  struct Class : Primitive {                                            \
    Class() : Primitive(#Class) {}                                      \
    explicit Class(const Operand& other)                                \
        : Primitive(#Class, {{"other", internal::number_of(other)}}) {} \
  };
// `Class` takes two tensors, and ClassScalar a tensor and a number. The function picks one.
#define SHARDWRIGHT_BINARY(Class, Reflected, function)         \
  SHARDWRIGHT_CLASS(Class)                                     \
  SHARDWRIGHT_SCALAR(Class##Scalar)                            \
  inline Tensor function(const Operand& a, const Operand& b) { \
    return internal::apply_overload(#Class, #Reflected, a, b); \
  }
#define SHARDWRIGHT_ALIAS(alias, function) \
  inline Tensor alias(const Operand& a, const Operand& b) { return function(a, b); }
// NOLINTEND(bugprone-macro-parentheses)

SHARDWRIGHT_BINARY(Add, Add, add)
SHARDWRIGHT_BINARY(Sub, RSub, subtract)
SHARDWRIGHT_BINARY(Mul, Mul, multiply)
SHARDWRIGHT_BINARY(Div, RDiv, divide)
SHARDWRIGHT_BINARY(FloorDiv, RFloorDiv, floor_divide)
SHARDWRIGHT_BINARY(FloorMod, RFloorMod, remainder)
SHARDWRIGHT_BINARY(Pow, RPow, pow)
SHARDWRIGHT_BINARY(Maximum, Maximum, maximum)
SHARDWRIGHT_BINARY(Minimum, Minimum, minimum)
SHARDWRIGHT_BINARY(Atan2, RAtan2, atan2)
SHARDWRIGHT_ALIAS(sub, subtract)
SHARDWRIGHT_ALIAS(mul, multiply)
SHARDWRIGHT_ALIAS(div, divide)
SHARDWRIGHT_ALIAS(mod, remainder)
SHARDWRIGHT_ALIAS(power, pow)
// The number comes first: RSubScalar(1)(x) is 1 - x.
SHARDWRIGHT_SCALAR(RSubScalar)
SHARDWRIGHT_SCALAR(RDivScalar)
SHARDWRIGHT_SCALAR(RFloorDivScalar)
SHARDWRIGHT_SCALAR(RFloorModScalar)
SHARDWRIGHT_SCALAR(RPowScalar)
SHARDWRIGHT_SCALAR(RAtan2Scalar)

// An integer or bool tensor is compared with a number exactly. For a float tensor the number is
// first rounded to the tensor's type.
SHARDWRIGHT_BINARY(Equal, Equal, equal)
SHARDWRIGHT_BINARY(NotEqual, NotEqual, not_equal)
SHARDWRIGHT_BINARY(Less, Greater, less)
SHARDWRIGHT_BINARY(LessEqual, GreaterEqual, less_equal)
SHARDWRIGHT_BINARY(Greater, Less, greater)
SHARDWRIGHT_BINARY(GreaterEqual, LessEqual, greater_equal)
SHARDWRIGHT_ALIAS(eq, equal)
SHARDWRIGHT_ALIAS(ne, not_equal)
SHARDWRIGHT_ALIAS(lt, less)
SHARDWRIGHT_ALIAS(le, less_equal)
SHARDWRIGHT_ALIAS(gt, greater)
SHARDWRIGHT_ALIAS(ge, greater_equal)

SHARDWRIGHT_BINARY(BitwiseAnd, BitwiseAnd, bitwise_and)
SHARDWRIGHT_BINARY(BitwiseOr, BitwiseOr, bitwise_or)
SHARDWRIGHT_BINARY(BitwiseXor, BitwiseXor, bitwise_xor)
SHARDWRIGHT_UNARY(Invert, bitwise_not)
SHARDWRIGHT_BINARY(LogicalAnd, LogicalAnd, logical_and)
SHARDWRIGHT_BINARY(LogicalOr, LogicalOr, logical_or)
SHARDWRIGHT_BINARY(LogicalXor, LogicalXor, logical_xor)
SHARDWRIGHT_UNARY(LogicalNot, logical_not)

SHARDWRIGHT_UNARY(Neg, negative)
SHARDWRIGHT_UNARY(Abs, abs)
SHARDWRIGHT_UNARY(Sign, sign)
SHARDWRIGHT_UNARY(Floor, floor)
SHARDWRIGHT_UNARY(Ceil, ceil)
SHARDWRIGHT_UNARY(Round, round)
SHARDWRIGHT_UNARY(Trunc, trunc)
SHARDWRIGHT_UNARY(Reciprocal, reciprocal)
SHARDWRIGHT_UNARY(Square, square)
SHARDWRIGHT_UNARY(Sqrt, sqrt)
SHARDWRIGHT_UNARY(Rsqrt, rsqrt)
SHARDWRIGHT_UNARY(Exp, exp)
SHARDWRIGHT_UNARY(Expm1, expm1)
SHARDWRIGHT_UNARY(Log, log)
SHARDWRIGHT_UNARY(Log1p, log1p)
SHARDWRIGHT_UNARY(Log2, log2)
SHARDWRIGHT_UNARY(Log10, log10)
SHARDWRIGHT_UNARY(Sin, sin)
SHARDWRIGHT_UNARY(Cos, cos)
SHARDWRIGHT_UNARY(Tan, tan)
SHARDWRIGHT_UNARY(Atan, atan)
SHARDWRIGHT_UNARY(Tanh, tanh)
SHARDWRIGHT_UNARY(Erf, erf)
SHARDWRIGHT_UNARY(IsNan, isnan)
SHARDWRIGHT_UNARY(IsInf, isinf)
SHARDWRIGHT_UNARY(IsFinite, isfinite)

SHARDWRIGHT_UNARY(ReLU, relu)
SHARDWRIGHT_UNARY(ReLU6, relu6)
SHARDWRIGHT_UNARY(Sigmoid, sigmoid)
SHARDWRIGHT_UNARY(LogSigmoid, log_sigmoid)
SHARDWRIGHT_UNARY(SiLU, silu)
SHARDWRIGHT_UNARY(Mish, mish)
SHARDWRIGHT_UNARY(HSigmoid, hardsigmoid)
SHARDWRIGHT_UNARY(HSwish, hardswish)

struct LeakyReLU : Primitive {
  explicit LeakyReLU(double negative_slope = 0.01)
      : Primitive("LeakyReLU", {{"negative_slope", negative_slope}}) {}
};
inline Tensor leaky_relu(const Operand& x, double negative_slope = 0.01) {
  return LeakyReLU(negative_slope)(x);
}

struct Elu : Primitive {
  explicit Elu(double alpha = 1) : Primitive("Elu", {{"alpha", alpha}}) {}
};
inline Tensor elu(const Operand& x, double alpha = 1) { return Elu(alpha)(x); }

struct Softplus : Primitive {
  explicit Softplus(double beta = 1, double threshold = 20)
      : Primitive("Softplus", {{"beta", beta}, {"threshold", threshold}}) {}
};
inline Tensor softplus(const Operand& x, double beta = 1, double threshold = 20) {
  return Softplus(beta, threshold)(x);
}

// `approximate` is "tanh" or "none". The class has MindSpore's default, the function PyTorch's.
struct GeLU : Primitive {
  explicit GeLU(const std::string& approximate = "tanh")
      : Primitive("GeLU", {{"approximate", approximate}}) {}
};
inline Tensor gelu(const Operand& x, const std::string& approximate = "none") {
  return GeLU(approximate)(x);
}

SHARDWRIGHT_CLASS(Select)
inline Tensor where(const Operand& condition, const Operand& a, const Operand& b) {
  return Select()(condition, a, b);
}

SHARDWRIGHT_CLASS(MaskedFill)
inline Tensor masked_fill(const Operand& x, const Operand& mask, const Operand& value) {
  return MaskedFill()(x, mask, value);
}

// Clip takes (x, min, max), and ClipScalar has numbers for bounds. The function picks one. A bound
// that is left out does not limit.
SHARDWRIGHT_CLASS(Clip)
struct ClipScalar : Primitive {
  explicit ClipScalar(const std::optional<Operand>& min, const std::optional<Operand>& max = {});
};
Tensor clip(const Operand& x, const std::optional<Operand>& min,
            const std::optional<Operand>& max = {});
inline Tensor clamp(const Operand& x, const std::optional<Operand>& min,
                    const std::optional<Operand>& max = {}) {
  return clip(x, min, max);
}

struct Cast : Primitive {
  explicit Cast(DType dtype) : Primitive("Cast", {{"dtype", dtype}}) {}
};
inline Tensor cast(const Operand& x, DType dtype) { return Cast(dtype)(x); }

SHARDWRIGHT_UNARY(StopGradient, stop_gradient)
SHARDWRIGHT_UNARY(ZerosLike, zeros_like)
SHARDWRIGHT_UNARY(OnesLike, ones_like)

struct FullLike : Primitive {
  explicit FullLike(const Operand& fill_value)
      : Primitive("FullLike", {{"fill_value", internal::number_of(fill_value)}}) {}
};
inline Tensor full_like(const Operand& x, const Operand& fill_value) {
  return FullLike(fill_value)(x);
}

#undef SHARDWRIGHT_CLASS
#undef SHARDWRIGHT_UNARY
#undef SHARDWRIGHT_SCALAR
#undef SHARDWRIGHT_BINARY
#undef SHARDWRIGHT_ALIAS

}  // namespace shardwright::ops
