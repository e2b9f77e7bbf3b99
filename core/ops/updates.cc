// Ops that only the planner makes: those that write over an input, and the stand-in for a transfer.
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

  op("Transfer").inputs({"x"});
}

}  // namespace shardwright::internal
