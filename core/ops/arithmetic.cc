// Elementwise arithmetic on two operands.
#include "core/ops/binary.h"

namespace shardwright::internal {
namespace {

using S = const Sides&;

template <Code kCode>
Expr applied_to(Expr x, Expr other) {
  return binary(kCode, x, other);
}

Expr difference(Expr x, Expr other) {
  if (x.type() == DType::kBool) throw TypeError("bools cannot be subtracted. Use ^, or astype.");
  return x - other;
}

// Small whole powers of floats are products, which are much faster.
Expr power(Expr x, Expr other) {
  const Term exponent = x.body->compute().terms[other.id];
  const bool is_number = exponent.code == Code::kConstant && is_float(exponent.type);
  if (is_number && exponent.real == 1) return x;
  if (is_number && exponent.real == 2) return x * x;
  return is_number && exponent.real == 3 ? x * x * x : binary(Code::kPow, x, other);
}

// An exponent that is a number stays one, so that a square's gradient is a product too.
Tensor by_base(S s) {
  if (const double n = s.other_number.value_or(0); n != 0)
    return s.dy * (s.other * ops::pow(s.x, n - 1));
  return s.dy * ops::where(ops::equal(s.other, 0), 0,
                           s.other * ops::pow(s.x, converted(s.other, s.y.dtype()) - 1));
}

Tensor by_exponent(S s) {
  return s.dy * ops::where(ops::equal(s.x, 0), 0, s.y * ops::log(converted(s.x, s.y.dtype())));
}

// The winner takes the gradient, and a tie shares it.
Tensor share(S s, const Tensor& loses) {
  return ops::where(ops::equal(s.x, s.other), s.dy * 0.5, ops::where(loses, 0, s.dy));
}

Tensor unchanged(S s) { return s.dy; }
Tensor flat(S s) { return ops::zeros_like(s.dy); }

// At the origin it is 1, so that the angle's gradient there is 0, as in PyTorch.
Tensor squared_radius(S s) {
  const Tensor sum = ops::square(s.x) + ops::square(s.other);
  return ops::where(ops::equal(sum, 0), 1, sum);
}

}  // namespace

void declare_arithmetic(OpList& op) {
  declare_binaries(
      op,
      {{"Add", "add", "add", "x + other.", Gives::kSame, applied_to<Code::kAdd>, "Add",
        Linearity::kInBoth, unchanged, unchanged, Arithmetic::kAdd},
       {"Sub", "subtract sub", "sub", "x - other.", Gives::kSame, difference, "",
        Linearity::kInBoth, unchanged, [](S s) { return -s.dy; }, Arithmetic::kSubtract},
       {"Mul", "multiply mul", "mul", "x * other.", Gives::kSame, applied_to<Code::kMul>, "Mul",
        Linearity::kInEach, [](S s) { return s.dy * s.other; }, [](S s) { return s.dy * s.x; },
        Arithmetic::kMultiply},
       {"Div", "divide div", "truediv", "x / other, as a float.", Gives::kFloat,
        applied_to<Code::kDiv>, "", Linearity::kInFirst, [](S s) { return s.dy / s.other; },
        [](S s) { return -s.dy * (s.x / s.other / s.other); }, Arithmetic::kDivide},
       {"FloorDiv", "floor_divide", "floordiv", "x / other, rounded down.", Gives::kNumber,
        applied_to<Code::kFloorDiv>, "", Linearity::kNot, flat, flat, Arithmetic::kFloorDivide},
       {"FloorMod", "remainder mod", "mod", "The remainder of x / other, with the sign of other.",
        Gives::kNumber, applied_to<Code::kFloorMod>, "", Linearity::kNot, unchanged,
        [](S s) { return -s.dy * ops::floor_divide(s.x, s.other); }, Arithmetic::kFloorMod},
       {"Pow", "pow power", "pow", "x to the power of other.", Gives::kNumber, power, "",
        Linearity::kNot, by_base, by_exponent},
       {"Maximum", "maximum", "", "The larger of two. NaN wins, and a tie shares the gradient.",
        Gives::kSame, applied_to<Code::kMax>, "Maximum", Linearity::kNot,
        [](S s) { return share(s, s.x < s.other); }, [](S s) { return share(s, s.x > s.other); },
        Arithmetic::kMaximum},
       {"Minimum", "minimum", "", "The smaller of two. NaN wins, and a tie shares the gradient.",
        Gives::kSame, applied_to<Code::kMin>, "Minimum", Linearity::kNot,
        [](S s) { return share(s, s.x > s.other); }, [](S s) { return share(s, s.x < s.other); },
        Arithmetic::kMinimum},
       {"Atan2", "atan2 arctan2", "", "The angle of the point (other, x).", Gives::kFloat,
        applied_to<Code::kAtan2>, "", Linearity::kNot,
        [](S s) { return s.dy * s.other / squared_radius(s); },
        [](S s) { return -s.dy * s.x / squared_radius(s); }}});
}

}  // namespace shardwright::internal
