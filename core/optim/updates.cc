// Ops that only the planner makes: the scalars of schedules and bias corrections, gradient
// accumulation, and the placeholder for a transfer.
//
// Every rank computes the scalars for itself, and all must get the same bits. So they use only
// operations whose rounding IEEE 754 fixes, and no function of a host's C library.
#include <cmath>
#include <numbers>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// "base", which is in [0, 1), to the power of a whole number: the product of base^(2^k) over the
// bits k that are set in it. Those powers are constants, and the later ones are all 0.
void whole_power_body(Body& body) {
  const auto base = body.get<double>("base");
  const Expr exponent = cast(body.load(0, {}), DType::kInt64);
  const Expr one = body.constant(1, DType::kFloat64);
  Expr product = one;
  int64_t bit = 1;
  for (; bit < int64_t{1} << 62 && std::pow(base, bit) > 0; bit *= 2) {
    const Expr is_set = binary(Code::kAnd, exponent, body.integer(bit));
    product = product * select(is_set, like(one, std::pow(base, bit)), one);
  }
  body.store({}, select(exponent < body.integer(bit), product, like(one, 0)), DType::kFloat64);
}

// (1 + cos(pi p)) / 2 for p in [0, 1]. That is sin(pi (1 - p) / 2)^2, and also 1 - sin(pi p / 2)^2.
// The form with the smaller angle is exact at its end, and its Taylor series is short.
void cosine_decay_body(Body& body) {
  constexpr int kLastPower = 19;
  const Expr progress = body.load(0, {});
  const Expr angle = binary(Code::kMin, progress, 1 - progress) * (std::numbers::pi / 2);
  Expr series = like(angle, 1);
  for (int power = kLastPower; power > 1; power -= 2)
    series = 1 - series * angle * angle * (1.0 / (power * (power - 1)));
  const Expr square = (series * angle) * (series * angle);
  body.store({}, select(progress < like(progress, 0.5), 1 - square, square), body.dtype(0));
}

}  // namespace

void declare_fused_updates(OpList& op);

void declare_updates(OpList& op) {
  declare_fused_updates(op);
  op("WholePower").inputs({"exponent"}).body(whole_power_body);
  op("CosineDecay").inputs({"progress"}).body(cosine_decay_body);

  // Gradient accumulation: folds one micro-batch's partial result into the step's total.
  op("Accumulate").inputs({"total", "x"}).overwrites({0}).body([](Body& body) {
    const Exprs at = body.indices(body.shape(0));
    const Expr total = body.load(0, at);
    const Expr addend = body.load(1, at);
    const auto combiner = static_cast<Combiner>(body.get<int64_t>("combiner"));
    body.store(at, binary(code_of(combiner), total, addend), body.dtype(0));
  });

  // The identity of a combiner, from which an accumulator starts.
  op("Neutral").body([](Body& body) {
    const auto dtype = body.get<DType>("dtype");
    const auto combiner = static_cast<Combiner>(body.get<int64_t>("combiner"));
    const Exprs at = body.indices(body.get<Shape>("shape"));
    body.store(at, body.add(identity_of(combiner, widen(dtype))), dtype);
  });

  // Turns a replicated value into a partial sum. It gives its input on the rank whose launch
  // argument "digit" is 0, and zeros on the others.
  op("Once").inputs({"x"}).body([](Body& body) {
    const Exprs at = body.indices(body.shape(0));
    const Expr digit = body.add({.code = Code::kArgument, .integer = body.get<int64_t>("digit")});
    const Expr first = binary(Code::kEqual, digit, body.integer(0));
    const Expr x = body.load(0, at);
    body.store(at, select(first, x, like(x, 0)), body.dtype(0));
  });

  op("Transfer").inputs({"x"}).traits(kTransfers);
}

}  // namespace shardwright::internal
