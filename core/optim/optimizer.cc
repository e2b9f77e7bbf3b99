// Adds what follows the backward pass: the gradient norm, clipping, the learning rate's schedule,
// the check for a step that is not finite, and each parameter's update.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <limits>

#include "core/ops/families.h"
#include "core/optim/in_place_update.h"
#include "core/passes/passes.h"

namespace shardwright::internal {
namespace {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();
// PyTorch's guard against dividing by a norm of 0.
constexpr double kClipEpsilon = 1e-6;

struct ResolvedGroup {
  UpdateRule rule;
  lr::Schedule lr;
  // Its rate over the optimizer's, in a step whose rate is given. None if there is no such ratio.
  std::optional<double> ratio = 1;
  // The first of the neighbouring groups that differ from it only in their patterns. They all share
  // that group's scalars.
  size_t first_alike = 0;
};

// One for each of the optimizer's groups, and a last one for the parameters that are in none.
std::vector<ResolvedGroup> resolve_groups(const optim::Optimizer& optimizer) {
  const std::vector<optim::Group>& groups = optimizer.groups;
  const double peak = optimizer.lr.peak;
  std::vector<ResolvedGroup> all;
  for (size_t g = 0; g < groups.size(); ++g) {
    const std::optional<lr::Schedule>& own = groups[g].lr;
    ResolvedGroup group{rule_for(optimizer, groups[g]), own.value_or(optimizer.lr), 1, g};
    if (own) {
      group.ratio = peak > 0 ? std::optional(own->peak / peak) : std::nullopt;
    } else if (g > 0 && !groups[g - 1].lr && all.back().rule == group.rule) {
      group.first_alike = all.back().first_alike;
    }
    all.push_back(std::move(group));
  }
  all.push_back({rule_for(optimizer), optimizer.lr, 1, groups.size()});
  return all;
}

void require_a_match(const Ir& ir, const optim::Group& group) {
  constexpr size_t kNamesShown = 8;
  std::vector<std::string> names;
  for (const auto& [name, value] : ir.sources) {
    if (!is_parameter(ir.producer(value))) continue;
    if (matches(group, name)) return;
    if (names.size() <= kNamesShown)
      names.push_back(names.size() < kNamesShown ? fmt::format("\"{}\"", name) : "...");
  }
  throw ValueError(fmt::format(
      "the optimizer's group \"{}\" matches no parameter. A group's pattern is as in a shell, with "
      "* for any text, and the parameters are {}",
      group.params, fmt::join(names, ", ")));
}

Tensor learning_rate(const lr::Schedule& schedule, const Tensor& step) {
  using Decay = lr::Schedule::Decay;
  const int64_t warmup = schedule.warmup_steps;
  const Tensor rising = ops::minimum(step / std::max<int64_t>(warmup, 1), 1) * schedule.peak;
  if (schedule.decay == Decay::kNone) return rising;
  const Tensor progress =
      ops::minimum((step - (warmup + 1)) / std::max<int64_t>(schedule.steps - warmup, 1), 1);
  const Tensor left =
      schedule.decay == Decay::kLinear ? 1 - progress : internal::apply("CosineDecay", {progress});
  return ops::where(step <= warmup, rising,
                    left * (schedule.peak - schedule.floor) + schedule.floor);
}

class StepBuilder {
 public:
  StepBuilder(std::shared_ptr<Ir> ir, const optim::Optimizer& optimizer, double clip_norm,
              DType state_dtype)
      : ir_(std::move(ir)),
        optimizer_(optimizer),
        groups_(resolve_groups(optimizer)),
        clip_norm_(clip_norm),
        narrows_state_(state_dtype == DType::kBFloat16) {}

  StepScalars run(int loss, const std::vector<Gradient>& gradients,
                  const std::vector<Write>& writes) {
    const Tensor norm = norm_of(gradients);
    const int home = ir_->origin->stage;
    const std::map<int, Tensor> spoiled = count_spoiled(writes);

    begin("is_finite", home);
    Tensor loss_here = TensorAccess::make(ir_, loss);
    if (ir_->producer(loss).origin.stage != home)
      loss_here = internal::apply("Identity", {loss_here});
    Tensor is_finite = ops::isfinite(loss_here) & ops::isfinite(norm);
    for (const auto& [stage, count] : spoiled) is_finite = is_finite & ops::equal(count, 0);
    // Every scalar of the update that depends on the batch follows from this one. So if ranks might
    // have rounded it differently, one broadcast here serves them all.
    norm_ = internal::apply("Identity", {ops::where(is_finite, norm, kUnbounded)},
                            {{"reconcile", true}});

    begin("lr", home);
    const Tensor rate = rate_of(groups_.back());
    for (const Gradient& gradient : gradients) update(gradient);
    return {TensorAccess::value(loss_here), TensorAccess::value(norm), TensorAccess::value(rate),
            TensorAccess::value(is_finite), TensorAccess::value(norm_)};
  }

 private:
  struct GroupScalars {
    NamedTensors named;
    Tensor is_finite;
  };

  int stage_of(const Gradient& gradient) const {
    return ir_->producer(gradient.parameter).origin.stage;
  }

  void begin(std::string name, int stage, Role role = Role::kOptimizer) {
    ir_->origin = Origin{.name = std::move(name),
                         .op = "Optimizer",
                         .role = role,
                         .stage = stage,
                         .from_optimizer = true};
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

  // For each stage that writes floats, how many elements it would change to one that is not finite.
  std::map<int, Tensor> count_spoiled(const std::vector<Write>& writes) {
    std::map<int, Tensor> counts;
    for (const Write& write : writes) {
      const int variable = ir_->sources.at(write.variable);
      if (!is_float(ir_->type(variable).dtype)) continue;
      const int stage = ir_->producer(variable).origin.stage;
      begin("is_finite", stage);
      const Tensor spoiled = internal::apply(ir_, {.op = &builtin_op("Spoils"),
                                                   .inputs = {variable, write.value},
                                                   .like = variable})[0]
                                 .sum();
      Tensor& count = counts[stage];
      count = count ? count + spoiled : spoiled;
    }
    return counts;
  }

  // A scalar that the executor feeds.
  Tensor own_input(std::string_view which, DType dtype) {
    const std::string name(which);
    Tensor& input = inputs_[name];
    if (input) return input;
    Node node{.op = &builtin_op("Input"),
              .attrs = {{"name", name}, {"batch_dim", int64_t{-1}}},
              .origin = {.name = name, .op = "Input", .stage = 0}};
    return input = TensorAccess::make(ir_, ir_->append(std::move(node), {{dtype, {}}})[0]);
  }

  Tensor rate_of(const ResolvedGroup& group) {
    Tensor planned = learning_rate(group.lr, step_of(ir_).astype(DType::kFloat64));
    if (!group.ratio) return planned;
    const Tensor given = own_input(kGivenRateInput, DType::kFloat64);
    return ops::where(given < 0, planned, given * *group.ratio);
  }

  // They are made once for each stage and group.
  const GroupScalars& scalars_of(int stage, size_t index) {
    GroupScalars& result = scalars_[{stage, index}];
    if (result.is_finite) return result;
    const ResolvedGroup& group = groups_[index];
    begin("lr", stage);
    // The schedule follows the step, but a bias correction counts the updates that were made.
    const Tensor count = own_input(kUpdatesInput, DType::kInt64).astype(DType::kFloat64) + 1;
    const Tensor rate = rate_of(group);
    const Tensor norm = converted(norm_, DType::kFloat64);
    // Without clipping the factor is 1, and the count is at least that.
    const Tensor clip =
        ops::minimum(clip_norm_ > 0 ? clip_norm_ / (norm + kClipEpsilon) : count, 1);
    const auto& declared = group.rule.definition->scalars;
    result.named = declared ? declared({group.rule.settings, rate, clip, count})
                            : NamedTensors{{"rate", rate}, {"clip", clip}};
    for (auto& [name, scalar] : result.named) scalar = converted(scalar, norm_.dtype());
    result.is_finite = norm < kUnbounded;
    return result;
  }

  Tensor add_state(int parameter, const std::string& name) {
    const TensorType type = ir_->type(parameter);
    const DType dtype = narrows_state_ ? DType::kBFloat16 : type.dtype;
    const Attrs attrs = {{"name", name}, {"shape", type.shape}, {"dtype", dtype}};
    return apply(ir_, {.op = &builtin_op("State"), .attrs = attrs, .like = parameter})[0];
  }

  void update(const Gradient& gradient) {
    const std::string name = ir_->producer(gradient.parameter).origin.name;
    const size_t group = groups_[group_of(optimizer_, name)].first_alike;
    const UpdateRule& rule = groups_[group].rule;
    const GroupScalars& scalars = scalars_of(stage_of(gradient), group);
    begin(name, stage_of(gradient), Role::kUpdate);
    UpdateOperands operands{.settings = rule.settings,
                            .scalars = scalars.named,
                            .parameter = TensorAccess::make(ir_, gradient.parameter),
                            .gradient = TensorAccess::make(ir_, gradient.value),
                            .state = {},
                            .is_finite = scalars.is_finite};
    for (const std::string& state : rule.state_names()) {
      const Tensor stored = add_state(gradient.parameter, fmt::format("{}:{}", name, state));
      operands.stored_state[state] = stored;
      operands.state[state] = converted(stored, operands.parameter.dtype());
    }
    write_in_place(operands, rule.definition->update(operands));
  }

  std::shared_ptr<Ir> ir_;
  const optim::Optimizer& optimizer_;
  std::vector<ResolvedGroup> groups_;
  double clip_norm_;
  bool narrows_state_;
  Tensor norm_;  // The gradient norm, or infinity in a step that is not finite.
  std::map<std::string, Tensor> inputs_;
  std::map<std::pair<int, size_t>, GroupScalars> scalars_;  // By stage and group.
};

}  // namespace

StepScalars add_optimizer(const std::shared_ptr<Ir>& ir, int loss,
                          const std::vector<Gradient>& gradients, const std::vector<Write>& writes,
                          const optim::Optimizer& optimizer, double clip_norm, DType state_dtype) {
  optim::check(optimizer);
  if (!std::isfinite(clip_norm) || clip_norm < 0)
    throw ValueError(fmt::format("clip_norm must be at least 0 and finite, not {}", clip_norm));
  for (const optim::Group& group : optimizer.groups) require_a_match(*ir, group);
  return StepBuilder(ir, optimizer, clip_norm, state_dtype).run(loss, gradients, writes);
}

}  // namespace shardwright::internal
