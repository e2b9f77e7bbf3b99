// The order in which each block of ranks runs its stages' tasks for each micro-batch.
#pragma once

#include <vector>

#include "core/graph/degrees.h"
#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// Stage s runs on block s % blocks, in round s / blocks of the forward pass. The backward pass has
// the same rounds in reverse, and under kZeroBubble as many again for the weights' gradients.
struct Pipeline {
  int pipeline_ranks = 1;
  int virtual_stages = 1;
  int micro_batches = 1;
  PipelineSchedule schedule = PipelineSchedule::kOneFOneB;

  // Whether weights' gradients are tasks of their own.
  bool defers() const {
    return schedule == PipelineSchedule::kZeroBubble && pipeline_ranks > 1 && micro_batches > 1;
  }
  auto operator<=>(const Pipeline&) const = default;
};

// A task for one micro-batch, on an ideal clock. It begins no sooner than those that it reads end.
struct ScheduledTask {
  ScheduleSlot schedule_slot;
  int micro_batch = 0;
  int64_t begin = 0;
  int64_t end = -1;
};

// For each block, in order.
std::vector<std::vector<ScheduledTask>> timetable(const Pipeline& pipeline);

// Gives each node of `ir` its block in place of its stage, and its round.
void fold_stages(Ir& ir, const Pipeline& pipeline);

// Moves the products that give weights' gradients, and all that follows from them, to later rounds.
// No other stage waits for those.
void defer_weight_gradients(SpmdGraph& spmd, int virtual_stages);

}  // namespace shardwright::internal
