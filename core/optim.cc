#include "core/optim.h"

namespace shardwright::lr {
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

}  // namespace shardwright::lr
