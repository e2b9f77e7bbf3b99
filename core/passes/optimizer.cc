#include <fmt/format.h>

#include <limits>
#include <numbers>

#include "core/ops/families.h"
#include "core/passes/passes.h"

namespace shardwright::internal {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// PyTorch's guard against dividing by a norm of 0.
constexpr double kClipEpsilon = 1e-6;

void check_range(std::string_view name, double value, double below = kInfinity) {
  if (value >= 0 && value < below) return;
  throw ValueError(fmt::format("{} must be at least 0 and {}, not {}", name,
                               below == kInfinity ? "finite" : fmt::format("below {}", below),
                               value));
}

const lr::Schedule& checked_schedule(const optim::Optimizer& optimizer) {
  const lr::Schedule& schedule =
      std::visit([](const auto& each) -> const lr::Schedule& { return each.lr; }, optimizer);
  check_range("the learning rate", schedule.peak);
  check_range("the learning rate's floor", schedule.floor);
  check_range("warmup_steps", static_cast<double>(schedule.warmup_steps));
  check_range("the schedule's steps", static_cast<double>(schedule.steps));
  if (const auto* adamw = std::get_if<optim::AdamW>(&optimizer)) {
    for (double beta : adamw->betas) check_range("each of betas", beta, 1);
    check_range("eps", adamw->eps);
    check_range("weight_decay", adamw->weight_decay);
  }
  return schedule;
}

Tensor learning_rate(const lr::Schedule& schedule, const Tensor& step) {
  using Decay = lr::Schedule::Decay;
  const int64_t warmup = schedule.warmup_steps;
  const Tensor rising = ops::minimum(step / std::max<int64_t>(warmup, 1), 1) * schedule.peak;
  if (schedule.decay == Decay::kNone) return rising;
  const Tensor progress =
      ops::minimum((step - (warmup + 1)) / std::max<int64_t>(schedule.steps - warmup, 1), 1);
  const Tensor left = schedule.decay == Decay::kLinear
                          ? 1 - progress
                          : (ops::cos(progress * std::numbers::pi) + 1) * 0.5;
  return ops::where(step <= warmup, rising,
                    left * (schedule.peak - schedule.floor) + schedule.floor);
}

class StepBuilder {
 public:
  StepBuilder(std::shared_ptr<Ir> ir, const optim::Optimizer& optimizer, double clip_norm)
      : ir_(std::move(ir)),
        schedule_(checked_schedule(optimizer)),
        adamw_(std::get_if<optim::AdamW>(&optimizer)),
        clip_norm_(clip_norm) {
    check_range("clip_norm", clip_norm);
  }

  StepScalars run(const std::vector<Gradient>& gradients) {
    norm_ = norm_of(gradients);
    for (const Gradient& gradient : gradients) update(gradient);
    return {TensorAccess::value(norm_), TensorAccess::value(rate_)};
  }

 private:
  int stage_of(const Gradient& gradient) const {
    return ir_->producer(gradient.parameter).origin.stage;
  }

  void begin(std::string name, int stage, Role role = Role::kOptimizer) {
    ir_->origin = Origin{.name = std::move(name), .op = "Optimizer", .role = role, .stage = stage};
  }

  // Each stage sums its own squares, and the first adds those sums.
  Tensor norm_of(const std::vector<Gradient>& gradients) {
    std::map<int, Tensor> sums;
    for (const Gradient& gradient : gradients) {
      begin("grad_norm", stage_of(gradient));
      const Tensor squares = ops::square(TensorAccess::make(ir_, gradient.value)).sum();
      Tensor& sum = sums[stage_of(gradient)];
      sum = sum ? sum + squares : squares;
    }
    begin("grad_norm", sums.begin()->first);
    Tensor total;
    for (const auto& [stage, sum] : sums) total = total ? total + sum : sum;
    return ops::sqrt(total);
  }

  // The inputs that follow the tensors in an update op, made once on each stage.
  const Tensors& scalars(int stage) {
    Tensors& result = scalars_[stage];
    if (!result.empty()) return result;
    begin("lr", stage);
    const Tensor step = step_of(ir_).astype(DType::kFloat64);
    const Tensor rate = learning_rate(schedule_, step);
    if (!rate_) rate_ = rate;
    const Tensor norm = converted(norm_, DType::kFloat64);
    const Tensor clip = clip_norm_ > 0 ? ops::minimum(clip_norm_ / (norm + kClipEpsilon), 1)
                                       : ops::minimum(step, 1);
    if (adamw_ == nullptr) {
      result = {rate * clip};
    } else {
      result = {clip, rate / (1 - ops::pow(adamw_->betas[0], step)),
                ops::rsqrt(1 - ops::pow(adamw_->betas[1], step)), 1 - rate * adamw_->weight_decay};
    }
    for (Tensor& scalar : result) scalar = converted(scalar, norm_.dtype());
    result.push_back(norm < kInfinity);
    return result;
  }

  int add_state(int parameter, const std::string& name) {
    const TensorType type = ir_->type(parameter);
    const Attrs attrs = {{"name", name}, {"shape", type.shape}, {"dtype", type.dtype}};
    return values_of(
        apply(ir_, {.op = &builtin_op("State"), .attrs = attrs, .like = parameter}))[0];
  }

  void update(const Gradient& gradient) {
    const std::vector<int> tail = values_of(scalars(stage_of(gradient)));
    const std::string name = ir_->producer(gradient.parameter).origin.name;
    begin(name, stage_of(gradient), Role::kUpdate);
    Node node{.op = &builtin_op("SGD"), .inputs = {gradient.parameter}, .like = gradient.parameter};
    if (adamw_ != nullptr) {
      node.op = &builtin_op("AdamW");
      node.attrs = {{"beta1", adamw_->betas[0]}, {"beta2", adamw_->betas[1]}, {"eps", adamw_->eps}};
      node.inputs.push_back(add_state(gradient.parameter, name + ":exp_avg"));
      node.inputs.push_back(add_state(gradient.parameter, name + ":exp_avg_sq"));
    }
    node.inputs.push_back(gradient.value);
    node.inputs.insert(node.inputs.end(), tail.begin(), tail.end());
    internal::apply(ir_, std::move(node));
  }

  std::shared_ptr<Ir> ir_;
  const lr::Schedule& schedule_;
  const optim::AdamW* adamw_;
  double clip_norm_;
  Tensor norm_;
  Tensor rate_;
  std::map<int, Tensors> scalars_;
};

}  // namespace

StepScalars add_optimizer(const std::shared_ptr<Ir>& ir, const std::vector<Gradient>& gradients,
                          const optim::Optimizer& optimizer, double clip_norm) {
  return StepBuilder(ir, optimizer, clip_norm).run(gradients);
}

}  // namespace shardwright::internal
