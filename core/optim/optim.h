// Optimizers and learning-rate schedules. The planner turns them into nodes of the graph.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/types.h"

namespace shardwright {
namespace lr {

// The rate of step n, counted from 1, is peak * n / warmup_steps up to `warmup_steps`. The step
// after that has `peak`, and the rate then decays so as to be `floor` from step `steps` + 1 on.
struct Schedule {
  enum class Decay : uint8_t { kNone, kLinear, kCosine };

  Schedule(double peak) : peak(peak) {}  // NOLINT(google-explicit-constructor): a constant rate.

  double peak;
  Decay decay = Decay::kNone;
  int64_t steps = 0;
  int64_t warmup_steps = 0;
  double floor = 0;
};

Schedule constant(double peak, int64_t warmup_steps = 0);
Schedule linear(double peak, int64_t steps, int64_t warmup_steps = 0, double floor = 0);
Schedule cosine(double peak, int64_t steps, int64_t warmup_steps = 0, double floor = 0);

// Throws a ValueError if a setting is negative or not finite.
void check(const Schedule& schedule);
// The rate of a step, counted from 1.
double rate_at(const Schedule& schedule, int64_t step);

}  // namespace lr

namespace optim {

// Other settings for the parameters whose names match a shell pattern. A parameter belongs to the
// first group that it matches, and a group that matches none is an error.
struct Group {
  std::string params;
  std::optional<lr::Schedule> lr = std::nullopt;
  std::optional<std::array<double, 2>> betas = std::nullopt;
  std::optional<double> eps = std::nullopt;
  std::optional<double> weight_decay = std::nullopt;
  std::optional<double> momentum = std::nullopt;
  // Any other hyperparameter, by its name.
  Attrs settings = {};
  // The name of another optimizer for these parameters, such as "sgd". The settings that the group
  // leaves out then have that optimizer's defaults, except for the learning rate.
  std::string optimizer = {};
};

// Each computes what PyTorch's optimizer of that name does, and has its defaults.
struct SGD {
  lr::Schedule lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  std::vector<Group> groups = {};
  bool nesterov = false;
};

struct AdamW {
  lr::Schedule lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  std::vector<Group> groups = {};
};

// Any optimizer, by the name under which core/optim/builtin_optimizers.cc declares it.
struct Optimizer {
  Optimizer(const SGD& sgd = {});  // NOLINT(google-explicit-constructor)
  Optimizer(const AdamW& adamw);   // NOLINT(google-explicit-constructor)
  Optimizer(std::string name, lr::Schedule lr, Attrs settings = {}, std::vector<Group> groups = {});

  std::string name;
  lr::Schedule lr;
  Attrs settings;  // Its hyperparameters. One that is left out has its default.
  std::vector<Group> groups;
};

// Throws a ValueError for an unknown optimizer, and for a setting that is unknown or out of range.
void check(const Optimizer& optimizer);

}  // namespace optim

namespace internal {

// A float64 input of every training plan: the rate of this step, or -1 for the schedule's.
constexpr std::string_view kGivenRateInput = "$given_lr";

// Throws a ValueError that names the setting, unless 0 <= value < below.
void check_non_negative(std::string_view name, double value,
                        double below = std::numeric_limits<double>::infinity());

}  // namespace internal
}  // namespace shardwright
