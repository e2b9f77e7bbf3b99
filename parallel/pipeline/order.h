// One order for all tasks and all transfers between stages, and each stage's cut of it.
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

// Both ends of a link start it at its place in the one order, and wait for it later. Whatever a
// stage waits for therefore comes earlier in that order, so the plan cannot deadlock, even when no
// send is buffered.
std::vector<std::vector<OrderEntry>> order_tasks(const TaskGraph& tasks, const Pipeline& pipeline);

}  // namespace shardwright::internal
