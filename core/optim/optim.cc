#include "core/optim/optim.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "core/base/error.h"

namespace shardwright {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

void check_range(std::string_view name, std::optional<double> value, double below = kInfinity) {
  if (!value || (*value >= 0 && *value < below)) return;
  throw ValueError(fmt::format("{} must be at least 0 and {}, not {}", name,
                               below == kInfinity ? "finite" : fmt::format("below {}", below),
                               *value));
}

}  // namespace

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
  check_range("the learning rate", schedule.peak);
  check_range("the learning rate's floor", schedule.floor);
  check_range("warmup_steps", static_cast<double>(schedule.warmup_steps), kMostSteps);
  check_range("the schedule's steps", static_cast<double>(schedule.steps), kMostSteps);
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
namespace {

void check_settings(const Group& group) {
  if (group.lr) lr::check(*group.lr);
  for (double beta : group.betas.value_or(std::array<double, 2>()))
    check_range("each of betas", beta, 1);
  check_range("eps", group.eps);
  check_range("weight_decay", group.weight_decay);
  check_range("momentum", group.momentum);
}

void check_groups(const std::vector<Group>& groups, bool of_adamw) {
  for (const Group& group : groups) {
    try {
      if (group.params.empty()) throw ValueError("it needs a pattern of names, such as \"*.bias\"");
      if (of_adamw && group.momentum) throw ValueError("AdamW has betas, and no momentum");
      if (!of_adamw && (group.betas || group.eps))
        throw ValueError("SGD has momentum, and no betas or eps");
      check_settings(group);
    } catch (const ValueError& error) {
      throw ValueError(fmt::format("the group \"{}\": {}", group.params, error.what()));
    }
  }
}

}  // namespace

void check(const Optimizer& optimizer) {
  if (const auto* adamw = std::get_if<AdamW>(&optimizer)) {
    check_settings({"", adamw->lr, adamw->betas, adamw->eps, adamw->weight_decay});
    check_groups(adamw->groups, /*of_adamw=*/true);
    return;
  }
  const auto& sgd = std::get<SGD>(optimizer);
  check_settings({.lr = sgd.lr, .weight_decay = sgd.weight_decay, .momentum = sgd.momentum});
  if (sgd.nesterov && sgd.momentum == 0) throw ValueError("nesterov needs a momentum above 0");
  check_groups(sgd.groups, /*of_adamw=*/false);
}

}  // namespace optim
}  // namespace shardwright
