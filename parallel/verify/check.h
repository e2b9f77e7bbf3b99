// The parts of the plan check. Each throws a PlanError, and relies on those before it.
#pragma once

#include <string>

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

[[noreturn]] void refuse_plan(const std::string& why);

// Every number in the plan names something that exists, and every view lies within its buffer.
void check_form(const PlanData& plan);

// Ranks agree on each transfer's type, size and place in the order, and none waits for ever.
void check_transfers(const PlanData& plan);

// Plays one program: what a call reads has been written, and has not been overwritten since.
void check_memory(const Stage& stage, const Program& program, int micro_batches);

}  // namespace shardwright::internal
