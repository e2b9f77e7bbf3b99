// Turns a pipeline schedule into each pipeline rank's list of tasks, sends and receives.
//
// Ranks that each chose their own order could deadlock: under 1F1B, rank 0 sends F1's result while
// rank 1 sends B0's, and neither has posted its receive. So all tasks and links are sorted by their
// times in the schedule into one total order, and each rank takes its own part of that:
//
//     rank 0:  F0  start(F0)  F1  start(F1)  start(B0)  B0
//     rank 1:      start(F0)  F0  start(F1)  B0  start(B0)  F1
//
// (The waits are left out.) This is deadlock avoidance by global ordering, as with locks.
#pragma once

#include <vector>

#include "parallel/pipeline/schedule.h"
#include "parallel/pipeline/tasks.h"

namespace shardwright::internal {

struct OrderEntry {
  enum class Kind : uint8_t { kCompute, kStart, kWait };

  Kind kind = Kind::kCompute;
  ScheduleSlot schedule_slot;
  int link = -1;  // Which one starts or is waited for.
  int micro_batch = 0;
};

// The entries of each pipeline rank.
using PipelineOrder = std::vector<std::vector<OrderEntry>>;

// Both ends of a link start it at its place in the one order, and wait for it later. Whatever a
// stage waits for therefore comes earlier in that order, so the plan cannot deadlock, even when no
// send is buffered.
PipelineOrder order_tasks(const TaskGraph& tasks, const Pipeline& pipeline);

}  // namespace shardwright::internal
