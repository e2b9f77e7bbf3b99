// Pipeline schedules: when each pipeline rank runs the forward and backward tasks of each
// micro-batch. A pipeline rank is the group of ranks that runs a stage.
//
// GPipe runs all forward tasks first. 1F1B (PipeDream-Flush) runs just enough of them to fill the
// pipeline, and then alternates, so that few micro-batches hold activations at once. For two
// pipeline ranks and three micro-batches:
//
//     rank 0:  F0 F1 .  .  B0 B0 F2 B1 B1 .  B2 B2
//     rank 1:  .  F0 B0 B0 F1 B1 B1 F2 B2 B2
//
// Megatron-LM's interleaved schedule gives each pipeline rank several virtual stages, which
// shortens the idle time at both ends. The zero-bubble schedule (ZB-H1) fills that time with the
// gradients of weights, for which no other rank waits.
#pragma once

#include <vector>

#include "core/graph/degrees.h"
#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// Stage s runs on pipeline rank s % pipeline_ranks, as its virtual stage s / pipeline_ranks. Each
// virtual stage is a round of the forward pass. The backward pass has the same rounds in reverse,
// and under kZeroBubble as many again for the weights' gradients.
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

// The tasks of each pipeline rank, in order.
std::vector<std::vector<ScheduledTask>> timetable(const Pipeline& pipeline);

// Gives each node its pipeline rank in place of its stage, and its virtual stage there.
Ir fold_stages(Ir ir, const Pipeline& pipeline);

// Moves the matmuls that give weights' gradients, and all that follows from them, to later rounds.
// No other stage waits for those.
SpmdGraph defer_weight_gradients(SpmdGraph spmd, int virtual_stages);

}  // namespace shardwright::internal
