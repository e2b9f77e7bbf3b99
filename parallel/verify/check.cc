#include "parallel/verify/check.h"

#include "core/base/error.h"

namespace shardwright::internal {

void refuse_plan(const std::string& why) {
  throw PlanError("the plan does not pass its check: " + why);
}

void check_plan(const PlanData& plan) {
  check_form(plan);
  check_transfers(plan);
  for (const Stage& stage : plan.stages) {
    for (const Program& program : stage.programs) check_memory(stage, program, plan.micro_batches);
  }
}

}  // namespace shardwright::internal
