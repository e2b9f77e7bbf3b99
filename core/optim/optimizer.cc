#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <cmath>
#include <limits>

#include "core/ops/families.h"
#include "core/passes/passes.h"

namespace shardwright::internal {
namespace {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();
// PyTorch's guard against dividing by a norm of 0.
constexpr double kClipEpsilon = 1e-6;

// What the parameters of one group are updated with.
struct Settings {
  lr::Schedule lr = 0;
  double weight_decay = 0;
  std::array<double, 2> betas = {};
  double eps = 0;
  double momentum = 0;
  // Its rate over the optimizer's, in a step whose rate is given. None if there is no such ratio.
  std::optional<double> ratio = 1;
};

const std::vector<optim::Group>& groups_of(const optim::Optimizer& optimizer) {
  return std::visit(
      [](const auto& each) -> const std::vector<optim::Group>& { return each.groups; }, optimizer);
}

Settings own_settings(const optim::Optimizer& optimizer) {
  if (const auto* adamw = std::get_if<optim::AdamW>(&optimizer))
    return {adamw->lr, adamw->weight_decay, adamw->betas, adamw->eps};
  const auto& sgd = std::get<optim::SGD>(optimizer);
  return {.lr = sgd.lr, .weight_decay = sgd.weight_decay, .momentum = sgd.momentum};
}

// Those of each group, and then the optimizer's own.
std::vector<Settings> settings_of(const optim::Optimizer& optimizer) {
  const Settings own = own_settings(optimizer);
  std::vector<Settings> all;
  for (const optim::Group& group : groups_of(optimizer)) {
    all.push_back({group.lr.value_or(own.lr), group.weight_decay.value_or(own.weight_decay),
                   group.betas.value_or(own.betas), group.eps.value_or(own.eps),
                   group.momentum.value_or(own.momentum)});
    if (group.lr) {
      all.back().ratio =
          own.lr.peak > 0 ? std::optional(group.lr->peak / own.lr.peak) : std::nullopt;
    }
  }
  all.push_back(own);
  return all;
}

bool matches(const optim::Group& group, const std::string& name) {
  return group.params == name || fnmatch(group.params.c_str(), name.c_str(), 0) == 0;
}

bool is_alike(const optim::Group& a, const optim::Group& b) {
  return !a.lr && !b.lr && a.betas == b.betas && a.eps == b.eps &&
         a.weight_decay == b.weight_decay && a.momentum == b.momentum;
}

void require_a_match(const Ir& ir, const optim::Group& group) {
  constexpr size_t kNamesShown = 8;
  std::vector<std::string> names;
  for (const auto& [name, value] : ir.sources) {
    if (ir.producer(value).op->name != "Parameter") continue;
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
  StepBuilder(std::shared_ptr<Ir> ir, const optim::Optimizer& optimizer, double clip_norm)
      : ir_(std::move(ir)),
        groups_(groups_of(optimizer)),
        settings_(settings_of(optimizer)),
        sgd_(std::get_if<optim::SGD>(&optimizer)),
        clip_norm_(clip_norm) {}

  StepScalars run(int loss, const std::vector<Gradient>& gradients,
                  const std::vector<Write>& writes) {
    const Tensor norm = norm_of(gradients);
    const int home = ir_->origin->stage;
    const std::map<int, Tensor> spoiled = count_spoiled(writes);

    begin("is_finite", home);
    Tensor loss_here = TensorAccess::make(ir_, loss);
    if (ir_->producer(loss).origin.stage != home)
      loss_here = internal::apply("Identity", {loss_here});
    Tensor sound = ops::isfinite(loss_here) & ops::isfinite(norm);
    for (const auto& [stage, count] : spoiled) sound = sound & ops::equal(count, 0);
    // Every scalar of the update that depends on the batch follows from this one. So if ranks might
    // have rounded it differently, one broadcast here serves them all.
    norm_ =
        internal::apply("Identity", {ops::where(sound, norm, kUnbounded)}, {{"reconcile", true}});

    begin("lr", home);
    const Tensor rate = rate_of(settings_.back());
    for (const Gradient& gradient : gradients) update(gradient);
    return {TensorAccess::value(loss_here), TensorAccess::value(norm), TensorAccess::value(rate),
            TensorAccess::value(sound), TensorAccess::value(norm_)};
  }

 private:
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

  Tensor rate_of(const Settings& settings) {
    Tensor planned = learning_rate(settings.lr, step_of(ir_).astype(DType::kFloat64));
    if (!settings.ratio) return planned;
    const Tensor given = own_input(kGivenRateInput, DType::kFloat64);
    return ops::where(given < 0, planned, given * *settings.ratio);
  }

  // The inputs that follow the tensors in an update op, made once for each stage and group.
  const Tensors& scalars(int stage, size_t group) {
    Tensors& result = scalars_[{stage, group}];
    if (!result.empty()) return result;
    const Settings& settings = settings_[group];
    begin("lr", stage);
    // The schedule follows the step, but the bias correction counts the updates, this one included.
    const Tensor update = own_input(kUpdatesInput, DType::kInt64).astype(DType::kFloat64) + 1;
    const Tensor rate = rate_of(settings);
    const Tensor norm = converted(norm_, DType::kFloat64);
    const Tensor clip = clip_norm_ > 0 ? ops::minimum(clip_norm_ / (norm + kClipEpsilon), 1)
                                       : ops::minimum(update, 1);
    if (sgd_ == nullptr) {
      const auto correction = [&](double beta) {
        return 1 - internal::apply("WholePower", {update}, {{"base", beta}});
      };
      result = {clip, rate / correction(settings.betas[0]),
                ops::rsqrt(correction(settings.betas[1])), 1 - rate * settings.weight_decay};
    } else if (settings.momentum > 0) {
      result = {clip, rate};
    } else {
      result = {rate * clip, 1 - rate * settings.weight_decay};
    }
    for (Tensor& scalar : result) scalar = converted(scalar, norm_.dtype());
    result.push_back(norm < kUnbounded);
    return result;
  }

  int add_state(int parameter, const std::string& name) {
    const TensorType type = ir_->type(parameter);
    const Attrs attrs = {{"name", name}, {"shape", type.shape}, {"dtype", type.dtype}};
    return values_of(
        apply(ir_, {.op = &builtin_op("State"), .attrs = attrs, .like = parameter}))[0];
  }

  void update(const Gradient& gradient) {
    const std::string name = ir_->producer(gradient.parameter).origin.name;
    size_t group = 0;
    while (group < groups_.size() && !matches(groups_[group], name)) ++group;
    // Neighbouring groups that differ only in their patterns share their scalars.
    while (group > 0 && group < groups_.size() && is_alike(groups_[group - 1], groups_[group]))
      --group;
    const Settings& settings = settings_[group];
    const std::vector<int> tail = values_of(scalars(stage_of(gradient), group));
    begin(name, stage_of(gradient), Role::kUpdate);
    Node node{.op = &builtin_op("SGD"), .inputs = {gradient.parameter}, .like = gradient.parameter};
    if (sgd_ == nullptr) {
      node.op = &builtin_op("AdamW");
      node.attrs = {
          {"beta1", settings.betas[0]}, {"beta2", settings.betas[1]}, {"eps", settings.eps}};
      node.inputs.push_back(add_state(gradient.parameter, name + ":exp_avg"));
      node.inputs.push_back(add_state(gradient.parameter, name + ":exp_avg_sq"));
    } else if (settings.momentum > 0) {
      node.op = &builtin_op("Momentum");
      node.attrs = {{"momentum", settings.momentum},
                    {"weight_decay", settings.weight_decay},
                    {"nesterov", sgd_->nesterov}};
      node.inputs.push_back(add_state(gradient.parameter, name + ":momentum_buffer"));
    }
    node.inputs.push_back(gradient.value);
    node.inputs.insert(node.inputs.end(), tail.begin(), tail.end());
    internal::apply(ir_, std::move(node));
  }

  std::shared_ptr<Ir> ir_;
  const std::vector<optim::Group>& groups_;
  std::vector<Settings> settings_;
  const optim::SGD* sgd_;  // Null for AdamW.
  double clip_norm_;
  Tensor norm_;  // Infinite in a bad step.
  std::map<std::string, Tensor> inputs_;
  std::map<std::pair<int, size_t>, Tensors> scalars_;
};

}  // namespace

StepScalars add_optimizer(const std::shared_ptr<Ir>& ir, int loss,
                          const std::vector<Gradient>& gradients, const std::vector<Write>& writes,
                          const optim::Optimizer& optimizer, double clip_norm) {
  optim::check(optimizer);
  if (!std::isfinite(clip_norm) || clip_norm < 0)
    throw ValueError(fmt::format("clip_norm must be at least 0 and finite, not {}", clip_norm));
  for (const optim::Group& group : groups_of(optimizer)) require_a_match(*ir, group);
  return StepBuilder(ir, optimizer, clip_norm).run(loss, gradients, writes);
}

}  // namespace shardwright::internal
