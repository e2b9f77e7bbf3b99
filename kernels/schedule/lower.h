// From a scheduled body to a loop nest.
#pragma once

#include <string>
#include <vector>

#include "kernels/schedule/nest.h"

namespace shardwright::internal::codegen {

// What one launch computes, and how.
struct KernelPhase {
  std::string pattern;
  FlatBody body;
  LoopSchedule schedule;
  // With a factored block loop, the last stores write partial results. The value of each is a
  // reduction, folded over one block only; block k writes at the store's offset plus k times the
  // number of results.
  int partial_stores = 0;
};

// Throws a ValueError if the schedule does not fit the body.
Nest lower(const KernelPhase& phase, std::vector<Memory> memories, DeviceKind device);

}  // namespace shardwright::internal::codegen
