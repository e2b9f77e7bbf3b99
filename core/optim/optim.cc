#include "core/optim/optim.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/base/error.h"
#include "core/optim/definition.h"

namespace shardwright {

void internal::check_non_negative(std::string_view name, double value, double below) {
  if (value >= 0 && value < below) return;
  throw ValueError(fmt::format("{} must be at least 0 and {}, not {}", name,
                               std::isinf(below) ? "finite" : fmt::format("below {}", below),
                               value));
}

namespace lr {
namespace {

Schedule make(Schedule::Decay decay, double peak, int64_t steps, int64_t warmup_steps,
              double floor) {
  Schedule schedule(peak);
  schedule.decay = decay;
  schedule.steps = steps;
  schedule.warmup_steps = warmup_steps;
  schedule.floor = floor;
  return schedule;
}

}  // namespace

Schedule constant(double peak, int64_t warmup_steps) {
  return make(Schedule::Decay::kNone, peak, 0, warmup_steps, 0);
}

Schedule linear(double peak, int64_t steps, int64_t warmup_steps, double floor) {
  return make(Schedule::Decay::kLinear, peak, steps, warmup_steps, floor);
}

Schedule cosine(double peak, int64_t steps, int64_t warmup_steps, double floor) {
  return make(Schedule::Decay::kCosine, peak, steps, warmup_steps, floor);
}

void check(const Schedule& schedule) {
  constexpr double kMostSteps = 0x1p53;
  internal::check_non_negative("the learning rate", schedule.peak);
  internal::check_non_negative("the learning rate's floor", schedule.floor);
  internal::check_non_negative("warmup_steps", static_cast<double>(schedule.warmup_steps),
                               kMostSteps);
  internal::check_non_negative("the schedule's steps", static_cast<double>(schedule.steps),
                               kMostSteps);
}

double rate_at(const Schedule& schedule, int64_t step) {
  check(schedule);
  if (step < 1) throw ValueError(fmt::format("there is no step {}: they count from 1", step));
  const int64_t warmup = schedule.warmup_steps;
  const auto share = [](int64_t done, int64_t all) {
    return std::min(static_cast<double>(done) / static_cast<double>(std::max<int64_t>(all, 1)),
                    1.0);
  };
  if (step <= warmup || schedule.decay == Schedule::Decay::kNone)
    return share(step, warmup) * schedule.peak;
  const double progress = share(step - warmup - 1, schedule.steps - warmup);
  const double left = schedule.decay == Schedule::Decay::kLinear
                          ? 1 - progress
                          : (std::cos(progress * std::numbers::pi) + 1) * 0.5;
  return left * (schedule.peak - schedule.floor) + schedule.floor;
}

}  // namespace lr

namespace optim {

Optimizer::Optimizer(std::string name, lr::Schedule lr, Attrs settings, std::vector<Group> groups)
    : name(std::move(name)), lr(lr), settings(std::move(settings)), groups(std::move(groups)) {}

Optimizer::Optimizer(const SGD& sgd)
    : Optimizer("sgd", sgd.lr,
                {{"momentum", sgd.momentum},
                 {"weight_decay", sgd.weight_decay},
                 {"nesterov", sgd.nesterov}},
                sgd.groups) {}

Optimizer::Optimizer(const AdamW& adamw)
    : Optimizer("adamw", adamw.lr,
                {{"betas", std::vector{adamw.betas[0], adamw.betas[1]}},
                 {"eps", adamw.eps},
                 {"weight_decay", adamw.weight_decay}},
                adamw.groups) {}

void check(const Optimizer& optimizer) {
  lr::check(optimizer.lr);
  internal::rule_for(optimizer);
  for (const Group& group : optimizer.groups) {
    try {
      if (group.params.empty()) throw ValueError("it needs a pattern of names, such as \"*.bias\"");
      if (group.lr) lr::check(*group.lr);
      internal::rule_for(optimizer, group);
    } catch (const ValueError& error) {
      throw ValueError(fmt::format("the group \"{}\": {}", group.params, error.what()));
    }
  }
}

}  // namespace optim
}  // namespace shardwright
