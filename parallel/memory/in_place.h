// Lets a call's result take the memory of an operand that nothing reads afterwards.
#pragma once

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// In both, the two buffers become one, and the other is left with no bytes and no use.

// For all-reduces.
void reduce_in_place(const PlanData& plan, Program& program);
// For generated calls that read each element only where they write it.
void share_buffers(const PlanData& plan, Program& program);

}  // namespace shardwright::internal
