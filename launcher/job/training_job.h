// What a trainer is asked to train.
#pragma once

#include <functional>
#include <string>

#include "parallel/plan.h"
#include "runtime/checkpoint.h"

namespace shardwright::internal {

struct TrainingJob {
  Plan plan;
  // The same job for another number of devices, after a host is lost or has come back. It throws
  // an Error for a number that the job cannot use.
  std::function<Plan(int devices)> plan_for;
  // One line, for `status`.
  std::function<std::string(const Plan&)> describe;
  int64_t steps = 0;  // 0 if it has no set end.
  int64_t batch = 0;  // Samples in a step.
  int64_t seq = 1;    // Tokens in each.
  RunState state;     // What its checkpoints record, but for how far it has come.
};

}  // namespace shardwright::internal
