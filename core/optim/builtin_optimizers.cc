// The table of optimizers. Each computes what PyTorch's optimizer of the same name does.
//
// Every replica of a parameter runs these updates for itself, and all must get the same bits. So
// they use only operations whose rounding IEEE 754 fixes. An update that uses others is still
// correct, but the planner then broadcasts its results from the first replica.
#include "core/ops/families.h"
#include "core/optim/in_place_update.h"

namespace shardwright::internal {
namespace {

// What is left of a parameter after one step of weight decay.
Tensor decay_factor(const GroupStep& step) {
  return 1 - step.rate * attr<double>(step.settings, "weight_decay");
}

bool has_momentum(const Attrs& settings) { return attr<double>(settings, "momentum") > 0; }

Exprs sgd_formula(const NamedElements& x, const Attrs& /*settings*/) {
  return {x.at("parameter") * x.at("decay") - x.at("gradient") * x.at("clipped_rate")};
}

Exprs momentum_formula(const NamedElements& x, const Attrs& settings) {
  const auto momentum = attr<double>(settings, "momentum");
  const Expr gradient =
      x.at("gradient") * x.at("clip") + x.at("parameter") * attr<double>(settings, "weight_decay");
  const Expr velocity = x.at("momentum_buffer") * momentum + gradient;
  const Expr direction =
      attr<bool>(settings, "nesterov") ? gradient + velocity * momentum : velocity;
  return {x.at("parameter") - direction * x.at("rate"), velocity};
}

OptimizerDefinition sgd_definition() {
  const optim::SGD defaults;
  return {
      .name = "sgd",
      .title = "SGD",
      .hyperparameters = {{"momentum", defaults.momentum},
                          {"weight_decay", defaults.weight_decay},
                          {"nesterov", defaults.nesterov}},
      .check =
          [](const Attrs& settings) {
            if (attr<bool>(settings, "nesterov") && !has_momentum(settings))
              throw ValueError("nesterov needs a momentum above 0");
          },
      .state = {{"momentum_buffer", has_momentum}},
      .scalars = [](const GroupStep& step) -> NamedTensors {
        if (has_momentum(step.settings)) return {{"clip", step.clip}, {"rate", step.rate}};
        return {{"clipped_rate", step.rate * step.clip}, {"decay", decay_factor(step)}};
      },
      .update =
          [](const UpdateOperands& operands) {
            return apply_fused_update(has_momentum(operands.settings) ? "Momentum" : "SGD",
                                      operands);
          },
  };
}

Exprs adamw_formula(const NamedElements& x, const Attrs& settings) {
  const auto& betas = attr<std::vector<double>>(settings, "betas");
  const Expr gradient = x.at("gradient") * x.at("clip");
  const Expr exp_avg = x.at("exp_avg") + (gradient - x.at("exp_avg")) * (1 - betas[0]);
  const Expr exp_avg_sq = x.at("exp_avg_sq") * betas[1] + gradient * gradient * (1 - betas[1]);
  const Expr denominator =
      unary(Code::kSqrt, exp_avg_sq) * x.at("rms_correction") + attr<double>(settings, "eps");
  const Expr decayed = x.at("parameter") * x.at("decay");
  return {decayed - x.at("step_size") * exp_avg / denominator, exp_avg, exp_avg_sq};
}

NamedTensors adamw_scalars(const GroupStep& step) {
  const auto& betas = attr<std::vector<double>>(step.settings, "betas");
  const auto bias_correction = [&](double beta) {
    return 1 - internal::apply("WholePower", {step.count}, {{"base", beta}});
  };
  return {{"clip", step.clip},
          {"step_size", step.rate / bias_correction(betas[0])},
          {"rms_correction", ops::rsqrt(bias_correction(betas[1]))},
          {"decay", decay_factor(step)}};
}

OptimizerDefinition adamw_definition() {
  const optim::AdamW defaults;
  return {
      .name = "adamw",
      .title = "AdamW",
      .hyperparameters = {{.name = "betas",
                           .default_value = std::vector{defaults.betas[0], defaults.betas[1]},
                           .below = 1,
                           .stored_as = {"beta1", "beta2"}},
                          {"eps", defaults.eps},
                          {"weight_decay", defaults.weight_decay}},
      .state = {{"exp_avg"}, {"exp_avg_sq"}},
      .scalars = adamw_scalars,
      .update =
          [](const UpdateOperands& operands) { return apply_fused_update("AdamW", operands); },
  };
}

}  // namespace

void declare_fused_updates(OpList& op) {
  declare_fused_update(op("SGD"), {}, {"clipped_rate", "decay"}, sgd_formula);
  declare_fused_update(op("Momentum"), {"momentum_buffer"}, {"clip", "rate"}, momentum_formula);
  declare_fused_update(op("AdamW"), {"exp_avg", "exp_avg_sq"},
                       {"clip", "step_size", "rms_correction", "decay"}, adamw_formula);
}

std::vector<OptimizerDefinition> builtin_optimizers() {
  return {sgd_definition(), adamw_definition()};
}

}  // namespace shardwright::internal
