// From a generated call to the launches that compute it.
#pragma once

#include <vector>

#include "kernels/schedule/lower.h"

namespace shardwright::internal::codegen {

struct ScheduledCall {
  std::vector<Memory> memories;     // Inputs, outputs, and then parts of the workspace.
  std::vector<KernelPhase> phases;  // In order.
  int64_t workspace_bytes = 0;
};

// Depends on nothing but the body and the views' types, shapes, strides and alignments.
ScheduledCall schedule_call(const Call& call, DeviceKind device, PackSize pack = PackSize::kUsual);

// One nest for each phase.
std::vector<Nest> lower_call(const Call& call, DeviceKind device, PackSize pack = PackSize::kUsual);

}  // namespace shardwright::internal::codegen
