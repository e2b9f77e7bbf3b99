// Gives every forward node a stage.
#pragma once

#include "core/passes/rewriter.h"

namespace shardwright::internal {

// The marks are sound, but a stage's share of the devices does not suit them.
class DevicesDoNotFit : public PlanError {
 public:
  using PlanError::PlanError;
};

// Refuses `set_stage` marks that no number of devices could run.
void check_stages(const Ir& ir);

// The number of stages that the `set_stage` marks ask for. They must leave none empty, and the
// devices must divide among them.
int count_stages(const Ir& ir, int devices);

// An unmarked node takes the latest stage among its marked ancestors. One with none is placed with
// its users, and copied where several stages need it; a parameter is instead owned by the first.
Rewritten assign_stages(const Ir& ir);

}  // namespace shardwright::internal
