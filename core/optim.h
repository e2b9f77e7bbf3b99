// Optimizers and learning-rate schedules. The planner turns them into nodes of the graph.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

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

}  // namespace lr

namespace optim {

// Each computes what PyTorch's optimizer of that name does, and has its defaults.
struct SGD {
  lr::Schedule lr = 1e-3;
};

struct AdamW {
  lr::Schedule lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

using Optimizer = std::variant<SGD, AdamW>;

}  // namespace optim
}  // namespace shardwright
