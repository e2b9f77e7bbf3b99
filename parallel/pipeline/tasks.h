// Groups an SPMD graph's nodes into tasks, and finds the values that pass between tasks. A task is
// all that one pipeline rank runs in one schedule slot.
#pragma once

#include <map>
#include <vector>

#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// The transfers that one task of a stage hands to another stage.
struct Link {
  ScheduleSlot schedule_slot;
  int from = 0;
  int to = 0;
  std::vector<int> nodes;
  ScheduleSlot arrives;  // The receiver's first task that may read them.
};

struct TaskGraph {
  // For each stage, the nodes of each task in order. A free node that is not stored is in none.
  std::vector<std::map<ScheduleSlot, std::vector<int>>> stages;
  std::vector<Link> links;
  // For each value, whether it is kept in memory for another task or for the outside.
  std::vector<bool> stored;
};

struct TaskedGraph {
  SpmdGraph spmd;
  TaskGraph tasks;
};

TaskedGraph group_tasks(SpmdGraph spmd, int stages);

}  // namespace shardwright::internal
