// A scheduled function as a tree, for one kind of device. It is printed, and made into nests.
#pragma once

#include <string>
#include <vector>

#include "kernels/schedule/nest.h"
#include "kernels/te/placement.h"

namespace shardwright::internal::te {

struct StageStatement {
  enum class Kind : uint8_t {
    kLoop,      // Runs `body` for each step of loop `number`.
    kIf,        // Runs `body` if term `number`.
    kAllocate,  // The buffer `number`, to the end of the enclosing body.
    kAssign,    // Evaluates all of `values`, and then writes each to its target, a load term.
    kFold,  // Combines the targets over the threads of loop `number`, and gives each the result.
    kBarrier,
  };

  Kind kind = Kind::kAssign;
  int number = 0;
  std::vector<int> targets;
  std::vector<int> values;
  Folding folding;
  std::vector<StageStatement> body;
};

using Statements = std::vector<StageStatement>;

// A stage at the root, with those that are computed at it.
struct StageLaunch {
  const PlacedStage* root = nullptr;
  bool is_scheduled = false;  // Otherwise a template schedules it.
  Statements body;
};

// In order. It adds the buffers of accumulators. Throws a ValueError if the schedule is not legal.
std::vector<StageLaunch> make_launches(Placement& placement, DeviceKind device);

std::string describe(const Placement& placement, const std::vector<StageLaunch>& launches);

// A call that runs the launches. Its inputs and its outputs are those of the placement.
Call make_call(const Placement& placement, const std::vector<StageLaunch>& launches,
               DeviceKind device);

}  // namespace shardwright::internal::te
