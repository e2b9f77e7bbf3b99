// Activation functions. Each gradient reads the op's input, which the forward pass keeps anyway.
#include <fmt/format.h>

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
  const auto& form = attr<std::string>(attrs, "approximate");
  if (form != "tanh" && form != "none") {
    throw ValueError(fmt::format(R"(approximate is "none" or "tanh", not "{}")", form));
  }
  return form == "tanh";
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

}  // namespace

void declare_activations(OpList& op) {
  op("ReLU")
      .inputs({"x"})
      .body(elementwise(Gives::kNumber,
                        [](const Exprs& x) { return binary(Code::kMax, x[0], like(x[0], 0)); }))
      .gradient([](const Backward& b) { return Tensors{ops::where(b.x() > 0, b.dy(), 0)}; });

  op("Sigmoid")
      .inputs({"x"})
      .body(elementwise(Gives::kFloat, [](const Exprs& x) { return sigmoid(x[0]); }))
      .gradient([](const Backward& b) {
        const Tensor gate = ops::sigmoid(b.x());
        return Tensors{b.dy() * (gate * (1 - gate))};
      });

  op("SiLU")
      .inputs({"x"})
      .body(elementwise(Gives::kFloat, [](const Exprs& x) { return x[0] * sigmoid(x[0]); }))
      .gradient([](const Backward& b) {
        const Tensor gate = ops::sigmoid(b.x());
        return Tensors{b.dy() * (gate * (b.x() * (1 - gate) + 1))};
      });

  op("GeLU").inputs({"x"}).body(gelu_body).gradient(gelu_gradient);
}

}  // namespace shardwright::internal
