// Elementwise functions of one operand.
#include <limits>
#include <numbers>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

using B = const Backward&;

template <Code kCode>
Expr of(Expr x) {
  return unary(kCode, x);
}

Expr negated(Expr x) {
  if (x.type() == DType::kBool) throw TypeError("a bool has no negative. Use ~, or astype.");
  return -x;
}

Expr sign_of(Expr x) {
  return select(like(x, 0) < x, like(x, 1), select(x < like(x, 0), like(x, -1), x));
}

// The magnitude of `x` as a float, whatever its type, and infinity in that type.
std::pair<Expr, Expr> size_and_infinity(Expr x) {
  const Expr size = unary(Code::kAbs, cast(x, as_float(x.type())));
  return {size, like(size, std::numeric_limits<double>::infinity())};
}

void declare_exact(OpList& op) {
  constexpr Gives kSame = Gives::kSame;
  declare_unary(op, "Neg", "negative neg .__neg__", kSame, negated, "-x.")
      .linear_in()
      .gradient([](B b) { return -b.dy(); });
  declare_unary(op, "Abs", "abs .__abs__", kSame, of<Code::kAbs>, "The absolute value.")
      .gradient(
          [](B b) { return ops::where(b.x() > 0, b.dy(), ops::where(b.x() < 0, -b.dy(), 0)); });
  declare_unary(
      op, "Square", "square", Gives::kNumber, [](Expr x) { return x * x; }, "x * x.")
      .gradient([](B b) { return b.dy() * (b.x() * 2); });
  declare_unary(op, "Sign", "sign", kSame, sign_of, "-1, 0 or 1.").gradient(zero_gradient);
  declare_unary(op, "Floor", "floor", kSame, of<Code::kFloor>, "Rounds down.")
      .gradient(zero_gradient);
  declare_unary(op, "Ceil", "ceil", kSame, of<Code::kCeil>, "Rounds up.").gradient(zero_gradient);
  declare_unary(op, "Round", "round", kSame, of<Code::kRound>, "Rounds, with ties to even.")
      .gradient(zero_gradient);
  declare_unary(op, "Trunc", "trunc", kSame, of<Code::kTrunc>, "Rounds toward 0.")
      .gradient(zero_gradient);
  declare_unary(
      op, "IsNan", "isnan", Gives::kBool,
      [](Expr x) { return unary(Code::kNot, binary(Code::kEqual, x, x)); }, "Whether x is NaN.");
  declare_unary(
      op, "IsInf", "isinf", Gives::kBool,
      [](Expr x) {
        const auto [size, infinity] = size_and_infinity(x);
        return binary(Code::kEqual, size, infinity);
      },
      "Whether x is infinite.");
  declare_unary(
      op, "IsFinite", "isfinite", Gives::kBool,
      [](Expr x) {
        const auto [size, infinity] = size_and_infinity(x);
        return size < infinity;
      },
      "Whether x is neither infinite nor NaN.");
}

}  // namespace

void declare_math(OpList& op) {
  using std::numbers::ln10;
  using std::numbers::ln2;
  declare_exact(op);
  const auto real = [&](const char* name, const char* functions, Expr (*formula)(Expr),
                        const char* doc, Tensor (*gradient)(B)) {
    declare_unary(op, name, functions, Gives::kFloat, formula, doc).gradient(gradient);
  };
  real(
      "Reciprocal", "reciprocal", [](Expr x) { return 1 / x; }, "1 / x.",
      [](B b) { return -b.dy() * ops::square(b.y()); });
  real("Sqrt", "sqrt", of<Code::kSqrt>, "The square root.",
       [](B b) { return b.dy() / (b.y() * 2); });
  real(
      "Rsqrt", "rsqrt", [](Expr x) { return 1 / unary(Code::kSqrt, x); }, "1 / sqrt(x).",
      [](B b) { return b.dy() * (b.y() * ops::square(b.y()) * -0.5); });
  real("Exp", "exp", of<Code::kExp>, "e to the power of x.", [](B b) { return b.dy() * b.y(); });
  real("Expm1", "expm1", of<Code::kExpm1>, "exp(x) - 1, precise near 0.",
       [](B b) { return b.dy() * (b.y() + 1); });
  real("Log", "log", of<Code::kLog>, "The natural logarithm.", [](B b) { return b.dy() / b.x(); });
  real("Log1p", "log1p", of<Code::kLog1p>, "log(1 + x), precise near 0.",
       [](B b) { return b.dy() / (b.x() + 1); });
  real(
      "Log2", "log2", [](Expr x) { return unary(Code::kLog, x) / like(x, ln2); },
      "log(x) / log(2).", [](B b) { return b.dy() / (b.x() * ln2); });
  real(
      "Log10", "log10", [](Expr x) { return unary(Code::kLog, x) / like(x, ln10); },
      "log(x) / log(10).", [](B b) { return b.dy() / (b.x() * ln10); });
  real("Sin", "sin", of<Code::kSin>, "The sine.", [](B b) { return b.dy() * ops::cos(b.x()); });
  real("Cos", "cos", of<Code::kCos>, "The cosine.", [](B b) { return b.dy() * -ops::sin(b.x()); });
  real("Tan", "tan", of<Code::kTan>, "The tangent.",
       [](B b) { return b.dy() * (ops::square(b.y()) + 1); });
  real("Atan", "atan arctan", of<Code::kAtan>, "The inverse tangent.",
       [](B b) { return b.dy() / (ops::square(b.x()) + 1); });
  real("Tanh", "tanh", of<Code::kTanh>, "The hyperbolic tangent.",
       [](B b) { return b.dy() * (1 - ops::square(b.y())); });
  real("Erf", "erf", of<Code::kErf>, "The error function.", [](B b) {
    return b.dy() * (ops::exp(-ops::square(b.x())) * (2 * std::numbers::inv_sqrtpi));
  });
}

}  // namespace shardwright::internal
