// Lets a call's result take the memory of an operand that nothing reads afterwards.
#pragma once

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// For all-reduces, and for generated calls that read each element only where they write it. The two
// buffers become one, and the other is left with no bytes and no use.
void share_buffers(const PlanData& plan, Program& program);

}  // namespace shardwright::internal
