// Arithmetic, logic, activations and casts.
#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

using Binary = Tensor (*)(const Operand&, const Operand&);

// Before opset 7, the second input begins at `axis`.
void align(Use& n) {
  n.ignore("broadcast");
  if (n.has("axis"))
    n.inputs[1] =
        along_axis(n[1], checked_axis(n.axis(n[0].ndim()) + n[1].ndim() - 1, n[0].ndim()), n[0]);
}

Tensor combined(Use& n, Binary function) {
  align(n);
  const Operand second = n.beside(1, n[0]);
  return function(std::holds_alternative<Tensor>(second.value) ? n.beside(0, n[1]) : n[0], second);
}

Tensor truncated_quotient(const Tensor& a, const Tensor& b) {
  return ops::floor_divide(a, b) + (ops::not_equal(a % b, 0) & ops::not_equal(a < 0, b < 0));
}

// An odd function, from its values at and above 0.
Tensor odd(const Tensor& x, Tensor (*function)(const Tensor&)) {
  const Tensor y = function(ops::where(x < 0, -x, x));
  return ops::where(x < 0, -y, y);
}

Tensor remainder_of(Use& n) {
  if (!n.flag("fmod")) return n[0] % n[1];
  if (!is_float(n[0].dtype())) return n[0] - n[1] * truncated_quotient(n[0], n[1]);
  // Abs would have no slope at 0.
  const Tensor rest = ops::where(n[0] < 0, -n[0], n[0]) % ops::abs(n[1]);
  return ops::where(n[0] < 0, -rest, rest);
}

// The divisor is split in two, since the whole of it may not fit the type.
Tensor shifted(Use& n) {
  const int64_t bits = 8 * size_of(n[0].dtype());
  const Tensor by = ops::where((n[1] < 0) | (n[1] > bits), bits, n[1]);
  const Tensor half = ops::floor_divide(by, 2);
  const Tensor first = ops::pow(2, half);
  const Tensor second = ops::pow(2, by - half);
  if (n.choice("direction", {"LEFT", "RIGHT"}) == "LEFT") return n[0] * first * second;
  return ops::floor_divide(ops::floor_divide(n[0], first), second);
}

Tensor clipped(Use& n) {
  Tensor x = ops::identity(n[0]);
  for (const size_t slot : {1, 2}) {
    const char* name = slot == 1 ? "min" : "max";
    if (!n.has(slot) && !n.has(name)) continue;
    const Operand bound = n.has(slot) ? n.beside(slot, x) : n.real(name);
    // A float on a bound gets no gradient, as in PyTorch's clamp. Integers here narrow a
    // quantiser's range, whose ends do pass one.
    const Tensor is_past = is_float(x.dtype()) ? (slot == 1 ? x <= bound : x >= bound)
                                               : (slot == 1 ? x < bound : x > bound);
    x = ops::where(is_past, bound, x);
  }
  return x;
}

Tensor folded(const Use& n, Binary function) {
  Tensor total = n.inputs.size() == 1 ? ops::identity(n[0]) : n[0];
  for (size_t i = 1; i < n.inputs.size(); ++i) total = function(total, n[i]);
  return total;
}

Tensor cast_to(Use& n, DType dtype) {
  // Both are about floats of 8 bits.
  n.ignore("saturate");
  n.ignore("round_mode");
  return n[0].astype(dtype);
}

Tensor gelu_of(Use& n) { return ops::gelu(n[0], n.choice("approximate", {"none", "tanh"})); }
Tensor swish_of(Use& n) { return n[0] * ops::sigmoid(n[0] * n.real("alpha")); }

void declare_arithmetic(Operators& add) {
  for (const auto& [name, function] :
       std::map<std::string, Binary>{{"Add", ops::add},
                                     {"Sub", ops::subtract},
                                     {"Mul", ops::multiply},
                                     {"Equal", ops::equal},
                                     {"Less", ops::less},
                                     {"LessOrEqual", ops::less_equal},
                                     {"Greater", ops::greater},
                                     {"GreaterOrEqual", ops::greater_equal},
                                     {"And", ops::logical_and},
                                     {"Or", ops::logical_or},
                                     {"Xor", ops::logical_xor},
                                     {"BitwiseAnd", ops::bitwise_and},
                                     {"BitwiseOr", ops::bitwise_or},
                                     {"BitwiseXor", ops::bitwise_xor}}) {
    add(name, [function = function](Use& n) { return combined(n, function); });
  }
  add("Div", [](Use& n) {
    if (is_float(n[0].dtype())) return combined(n, ops::divide);
    align(n);
    return truncated_quotient(n[0], n[1]);
  });
  add("Pow", [](Use& n) {
    if (is_float(n[0].dtype())) return combined(n, ops::pow);
    return ops::pow(n[0],
                    converted(n[1], is_float(n[1].dtype()) ? DType::kFloat64 : DType::kInt64));
  });
  add("Mod", remainder_of);
  add("BitShift", shifted);
  add("Clip", clipped);
  add("Sum", [](Use& n) { return folded(n, ops::add); });
  add("Mean", [](Use& n) { return folded(n, ops::add) / n.inputs.size(); });
  add("Max", [](Use& n) { return folded(n, ops::maximum); });
  add("Min", [](Use& n) { return folded(n, ops::minimum); });
  add("Where", [](Use& n) { return ops::where(n[0], n[1], n[2]); });
  add(
      "Cast", [](Use& n) { return cast_to(n, dtype_numbered(n.integer("to"))); }, 6);
  add("CastLike", [](Use& n) { return cast_to(n, n[1].dtype()); });
  add("IsInf", [](Use& n) {
    const Tensor sought =
        ops::where(n[0] < 0, n.flag("detect_negative"), n.flag("detect_positive"));
    return ops::isinf(n[0]) & sought;
  });
}

void declare_math(Operators& add) {
  for (const auto& [name, function] :
       std::map<std::string, Tensor (*)(const Operand&)>{{"Abs", ops::abs},
                                                         {"Neg", ops::negative},
                                                         {"Sign", ops::sign},
                                                         {"Floor", ops::floor},
                                                         {"Ceil", ops::ceil},
                                                         {"Round", ops::round},
                                                         {"Reciprocal", ops::reciprocal},
                                                         {"Sqrt", ops::sqrt},
                                                         {"Exp", ops::exp},
                                                         {"Expm1", ops::expm1},
                                                         {"Log", ops::log},
                                                         {"Log1p", ops::log1p},
                                                         {"Sin", ops::sin},
                                                         {"Cos", ops::cos},
                                                         {"Tan", ops::tan},
                                                         {"Atan", ops::atan},
                                                         {"Tanh", ops::tanh},
                                                         {"Erf", ops::erf},
                                                         {"IsNaN", ops::isnan},
                                                         {"Not", ops::logical_not},
                                                         {"BitwiseNot", ops::bitwise_not},
                                                         {"Relu", ops::relu},
                                                         {"Sigmoid", ops::sigmoid},
                                                         {"HardSwish", ops::hardswish},
                                                         {"Mish", ops::mish},
                                                         {"Identity", ops::identity}}) {
    add(name, [function = function](Use& n) { return function(n[0]); });
  }
  using X = const Tensor&;
  add("Asin", [](Use& n) { return ops::atan2(n[0], ops::sqrt((1 - n[0]) * (1 + n[0]))); });
  add("Acos", [](Use& n) { return ops::atan2(ops::sqrt((1 - n[0]) * (1 + n[0])), n[0]); });
  add("Sinh", [](Use& n) { return (ops::expm1(n[0]) - ops::expm1(-n[0])) / 2; });
  add("Cosh", [](Use& n) { return (ops::exp(n[0]) + ops::exp(-n[0])) / 2; });
  add("Atanh", [](Use& n) { return (ops::log1p(n[0]) - ops::log1p(-n[0])) / 2; });
  add("Acosh",
      [](Use& n) { return ops::log1p(n[0] - 1 + ops::sqrt(n[0] - 1) * ops::sqrt(n[0] + 1)); });
  add("Asinh", [](Use& n) {
    return odd(n[0], [](X x) {
      // Past this, the square could overflow, and the ratio is 1 to within rounding.
      const Tensor bounded = ops::minimum(x, 1e18);
      return ops::log1p(x + x * (bounded / (1 + ops::sqrt(1 + ops::square(bounded)))));
    });
  });
}

void declare_activations(Operators& add) {
  add("LeakyRelu", [](Use& n) { return ops::leaky_relu(n[0], n.real("alpha")); });
  add("Elu", [](Use& n) { return ops::elu(n[0], n.real("alpha")); });
  add("Selu", [](Use& n) { return ops::elu(n[0], n.real("alpha")) * n.real("gamma"); });
  add("Celu", [](Use& n) {
    return ops::where(
        n[0] > 0, n[0],
        ops::expm1(ops::where(n[0] > 0, 0, n[0]) / n.real("alpha")) * n.real("alpha"));
  });
  add("PRelu", [](Use& n) {
    const Tensor slope =
        n.opset < 7 && n[1].ndim() == 1 && n[0].ndim() > 2 ? along_axis(n[1], 1, n[0]) : n[1];
    return ops::where(n[0] > 0, n[0], n[0] * slope);
  });
  add("ThresholdedRelu", [](Use& n) { return ops::where(n[0] > n.real("alpha"), n[0], 0); });
  add("HardSigmoid",
      [](Use& n) { return ops::clip(n[0] * n.real("alpha") + n.real("beta"), 0, 1); });
  add("Softplus", [](Use& n) { return -ops::log_sigmoid(-n[0]); });
  add("Softsign", [](Use& n) { return n[0] / (1 + ops::abs(n[0])); });
  add("Shrink", [](Use& n) {
    const double bias = n.real("bias");
    return ops::where(n[0] < -n.real("lambd"), n[0] + bias,
                      ops::where(n[0] > n.real("lambd"), n[0] - bias, 0));
  });
  add("Gelu", gelu_of);
  add("GeGLU", [](Use& n) { return gelu_of(n) * n[1]; });
  add("Swish", swish_of);
  add("SwiGLU", [](Use& n) { return swish_of(n) * n[1]; });
}

}  // namespace

void declare_elementwise(Operators& add) {
  declare_arithmetic(add);
  declare_math(add);
  declare_activations(add);
}

}  // namespace shardwright::internal::onnx
