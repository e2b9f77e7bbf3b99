// Activation functions. Each gradient reads the op's input, which the forward pass keeps anyway.
#include <numbers>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
// GELU's tanh form is x * sigmoid(kGeluScale * (x + kGeluCubic * x^3)), as (1 + tanh(u)) / 2 is
// sigmoid(2u). One exponential is cheaper than a tanh.
constexpr double kGeluScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

Expr sigmoid(Expr x) { return 1 / (unary(Code::kExp, -x) + 1); }

bool uses_tanh(const Attrs& attrs) {
  return choice_in(attrs, "approximate", {"none", "tanh"}) == "tanh";
}

void gelu_body(Body& body) {
  const bool approximate = uses_tanh(body.attrs());
  elementwise(Gives::kFloat, [approximate](const Exprs& inputs) {
    const Expr x = inputs[0];
    if (approximate) return x * sigmoid(x * (x * x * (kGeluScale * kGeluCubic) + kGeluScale));
    return x * 0.5 * (unary(Code::kErf, x * kSqrtHalf) + 1);
  })(body);
}

Tensors gelu_gradient(const Backward& b) {
  const Tensor& x = b.x();
  const Tensor squared = ops::square(x);
  if (uses_tanh(b.attrs)) {
    const Tensor gate = ops::sigmoid(x * (squared * (kGeluScale * kGeluCubic) + kGeluScale));
    const Tensor slope = squared * (3 * kGeluScale * kGeluCubic) + kGeluScale;
    return {b.dy() * (gate + x * gate * (1 - gate) * slope)};
  }
  const Tensor density = ops::exp(squared * -0.5) * (kSqrtHalf * std::numbers::inv_sqrtpi);
  return {b.dy() * ((ops::erf(x * kSqrtHalf) + 1) * 0.5 + x * density)};
}

Expr clamped(Expr x, double low, double high) {
  return binary(Code::kMin, binary(Code::kMax, x, like(x, low)), like(x, high));
}

Tensor passed_between(const Backward& b, double low, double high) {
  return ops::where((b.x() > low) & (b.x() < high), b.dy(), 0);
}

Expr log_sigmoid(Expr x) {
  return binary(Code::kMin, x, like(x, 0)) -
         unary(Code::kLog1p, unary(Code::kExp, -unary(Code::kAbs, x)));
}

Tensor softplus(const Tensors& inputs, const Attrs& attrs) {
  const Tensor x = floated(inputs[0]);
  const auto beta = attr<double>(attrs, "beta");
  const Tensor scaled = x * beta;
  return ops::where(scaled > attr<double>(attrs, "threshold"), x,
                    ops::log_sigmoid(-scaled) / -beta);
}

void declare_composed(OpList& op) {
  using X = const Tensors&;
  op("LeakyReLU")
      .inputs({"x"})
      .batches(Batching::kElementwise)
      .doc("x, times negative_slope where it is not above 0.")
      .settings("float negative_slope=0.01")
      .function("leaky_relu")
      .composite([](X inputs, const Attrs& attrs) {
        const Tensor x = floated(inputs[0]);
        return ops::where(x > 0, x, x * attr<double>(attrs, "negative_slope"));
      });
  op("Elu")
      .inputs({"x"})
      .batches(Batching::kElementwise)
      .doc("x above 0, and alpha * (exp(x) - 1) elsewhere.")
      .settings("float alpha=1.0")
      .function("elu")
      .composite([](X inputs, const Attrs& attrs) {
        const Tensor x = floated(inputs[0]);
        const Tensor below = ops::expm1(ops::where(x > 0, 0, x)) * attr<double>(attrs, "alpha");
        return ops::where(x > 0, x, below);
      });
  op("Softplus")
      .inputs({"x"})
      .batches(Batching::kElementwise)
      .doc("log(1 + exp(beta * x)) / beta, or x where beta * x is above the threshold.")
      .settings("float beta=1.0, float threshold=20.0")
      .function("softplus")
      .composite(softplus);
  op("Mish")
      .inputs({"x"})
      .batches(Batching::kElementwise)
      .doc("x * tanh(softplus(x)).")
      .function("mish")
      .composite([](X x, const Attrs&) { return x[0] * ops::tanh(ops::softplus(x[0])); });
  op("HSwish")
      .inputs({"x"})
      .batches(Batching::kElementwise)
      .doc("x * hardsigmoid(x).")
      .function("hardswish")
      .composite([](X x, const Attrs&) { return x[0] * ops::hardsigmoid(x[0]); });
}

}  // namespace

void declare_activations(OpList& op) {
  using B = const Backward&;
  declare_unary(
      op, "ReLU", "relu", Gives::kSame, [](Expr x) { return binary(Code::kMax, x, like(x, 0)); },
      "max(x, 0).")
      .gradient([](B b) { return ops::where(b.x() > 0, b.dy(), 0); });
  declare_unary(
      op, "ReLU6", "relu6", Gives::kSame, [](Expr x) { return clamped(x, 0, 6); },
      "min(max(x, 0), 6).")
      .gradient([](B b) { return passed_between(b, 0, 6); });
  declare_unary(op, "Sigmoid", "sigmoid", Gives::kFloat, sigmoid, "1 / (1 + exp(-x)).")
      .gradient([](B b) {
        const Tensor gate = ops::sigmoid(b.x());
        return b.dy() * (gate * (1 - gate));
      });
  declare_unary(op, "LogSigmoid", "log_sigmoid logsigmoid", Gives::kFloat, log_sigmoid,
                "log(sigmoid(x)), with no overflow.")
      .gradient([](B b) { return b.dy() * ops::sigmoid(-b.x()); });
  declare_unary(
      op, "HSigmoid", "hardsigmoid", Gives::kFloat,
      [](Expr x) { return clamped(x + 3, 0, 6) / like(x, 6); }, "relu6(x + 3) / 6.")
      .gradient([](B b) { return passed_between(b, -3, 3) / 6; });
  declare_unary(
      op, "SiLU", "silu", Gives::kFloat, [](Expr x) { return x * sigmoid(x); }, "x * sigmoid(x).")
      .gradient([](B b) {
        const Tensor gate = ops::sigmoid(b.x());
        return b.dy() * (gate * (b.x() * (1 - gate) + 1));
      });
  op("GeLU")
      .inputs({"x"})
      .batches(Batching::kElementwise)
      .doc(
          "x times the normal distribution's function at x. The class defaults to the tanh form, "
          "as in MindSpore, and the function to the exact one, as in PyTorch.")
      .settings("str approximate='tanh'")
      .function("gelu", "Tensor x, str approximate='none'")
      .body(gelu_body)
      .gradient(gelu_gradient);
  declare_composed(op);
}

}  // namespace shardwright::internal
