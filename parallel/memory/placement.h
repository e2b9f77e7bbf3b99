// Buffer placement: gives every buffer of a program its offset in the rank's one arena, so that
// nothing is allocated in a step.
//
// It is static memory planning by the method known as greedy by size. Liveness analysis gives each
// buffer the instructions from its first use to its last. The largest buffer is placed first, and
// each takes the lowest offset that is free for its whole life:
//
//     buffer  bytes  lives     offset
//     a       400    0 to 1    0
//     c       300    2 to 3    0      a is dead by then
//     b       200    1 to 2    400    it meets both
//
// An activation that lives from a forward task to a backward one gets a slot for each micro-batch
// that the pipeline has in flight.
#pragma once

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// Buffers come with their sizes, and get offsets and slots. Two share memory only if they are never
// needed at once.
void place_buffers(const PlanData& plan, const Stage& stage, Program& program);

}  // namespace shardwright::internal
