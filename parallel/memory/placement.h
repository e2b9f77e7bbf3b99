// Gives every buffer of a program its place in the rank's one arena.
#pragma once

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// Buffers come with their sizes, and get offsets and slots. Two share memory only if they are never
// needed at once, and an all-reduce runs in place where nothing reads its input afterwards.
void place_buffers(const PlanData& plan, const Stage& stage, Program& program);

}  // namespace shardwright::internal
