// Where a training plan says what became of a step.
#pragma once

#include <algorithm>
#include <string_view>

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// A bool, which is false if the step was bad and so changed nothing.
constexpr std::string_view kUpdatedOutput = "$updated";

// The rank that holds that output, the loss, the gradient norm and the learning rate.
inline int reporting_rank(const PlanData& plan) {
  for (int stage = 0; stage < std::ssize(plan.stages); ++stage) {
    if (std::ranges::count(plan.stages[stage].ports, kUpdatedOutput, &Port::name) > 0)
      return stage * plan.stage_ranks;
  }
  return 0;
}

}  // namespace shardwright::internal
