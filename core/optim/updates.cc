// Ops that only the planner makes: those that write over an input, the scalars that they need, and
// the stand-in for a transfer.
//
// Every replica of a weight runs its update for itself, and all must get the same bits. So these
// ops use only operations whose rounding IEEE 754 fixes, and no function of a host's C library.
#include <cmath>
#include <numbers>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// The inputs after the tensors are scalars. "apply" is false in a bad step, and then nothing
// changes.
void adamw_body(Body& body) {
  const Exprs at = body.indices(body.shape(0));
  const DType dtype = body.dtype(0);
  Exprs x;
  for (int i = 0; i < 8; ++i) x.push_back(cast(body.load_broadcast(i, at), dtype));
  const Expr apply = body.load(8, {});
  const auto beta1 = body.get<double>("beta1");
  const auto beta2 = body.get<double>("beta2");
  const Expr grad = x[3] * x[4];
  const Expr mean = x[1] + (grad - x[1]) * (1 - beta1);
  const Expr variance = x[2] * beta2 + grad * grad * (1 - beta2);
  const Expr spread = unary(Code::kSqrt, variance) * x[6] + body.get<double>("eps");
  const Exprs updated = {x[0] * x[7] - x[5] * mean / spread, mean, variance};
  for (size_t k = 0; k < updated.size(); ++k)
    body.store(at, select(apply, updated[k], x[k]), dtype);
}

void momentum_body(Body& body) {
  const Exprs at = body.indices(body.shape(0));
  const DType dtype = body.dtype(0);
  Exprs x;
  for (int i = 0; i < 5; ++i) x.push_back(cast(body.load_broadcast(i, at), dtype));
  const Expr apply = body.load(5, {});
  const auto momentum = body.get<double>("momentum");
  const Expr grad = x[2] * x[3] + x[0] * body.get<double>("weight_decay");
  const Expr velocity = x[1] * momentum + grad;
  const Expr direction = body.get<bool>("nesterov") ? grad + velocity * momentum : velocity;
  body.store(at, select(apply, x[0] - direction * x[4], x[0]), dtype);
  body.store(at, select(apply, velocity, x[1]), dtype);
}

void sgd_body(Body& body) {
  const Exprs at = body.indices(body.shape(0));
  const DType dtype = body.dtype(0);
  Exprs x;
  for (int i = 0; i < 4; ++i) x.push_back(cast(body.load_broadcast(i, at), dtype));
  body.store(at, select(body.load(4, {}), x[0] * x[3] - x[1] * x[2], x[0]), dtype);
}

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

void declare_updates(OpList& op) {
  op("SGD").inputs({"weight", "grad", "rate", "decay", "apply"}).overwrites({0}).body(sgd_body);

  op("Momentum")
      .inputs({"weight", "velocity", "grad", "clip", "rate", "apply"})
      .overwrites({0, 1})
      .body(momentum_body);

  op("AdamW")
      .inputs(
          {"weight", "mean", "variance", "grad", "clip", "rate", "correction", "decay", "apply"})
      .overwrites({0, 1, 2})
      .body(adamw_body);

  op("WholePower").inputs({"exponent"}).body(whole_power_body);
  op("CosineDecay").inputs({"progress"}).body(cosine_decay_body);

  // Folds one micro-batch's partial result into the step's.
  op("Accumulate").inputs({"total", "x"}).overwrites({0}).body([](Body& body) {
    const Exprs at = body.indices(body.shape(0));
    const Exprs x = {body.load(0, at), body.load(1, at)};
    const auto combiner = static_cast<Combiner>(body.get<int64_t>("combiner"));
    body.store(at, binary(code_of(combiner), x[0], x[1]), body.dtype(0));
  });

  // What an accumulator starts from.
  op("Neutral").body([](Body& body) {
    const auto dtype = body.get<DType>("dtype");
    const auto combiner = static_cast<Combiner>(body.get<int64_t>("combiner"));
    const Exprs at = body.indices(body.get<Shape>("shape"));
    body.store(at, body.add(identity_of(combiner, widen(dtype))), dtype);
  });

  // The input where launch argument "digit" is 0, and zeros elsewhere: a replicated value as a
  // partial sum.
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
