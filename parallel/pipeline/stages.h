// Gives every forward node a stage.
#pragma once

#include "core/passes/rewriter.h"
#include "parallel/plan.h"

namespace shardwright::internal {

// The marks are sound, but a stage's share of the devices does not suit them.
class DevicesDoNotFit : public PlanError {
 public:
  using PlanError::PlanError;
};

// Refuses `set_stage` marks that no number of devices could run.
void check_stages(const Ir& ir);

// The pipeline ranks that the `set_stage` marks ask for, and the virtual stages that each runs. The
// marks must leave no stage empty, and the devices must divide among the pipeline ranks.
std::pair<int, int> count_pipeline_ranks(const Ir& ir, const PlanOptions& options);

// The first node that is marked for each stage.
std::map<int, const Node*> marked_stages(const Ir& ir);

// For each node, the first stage that `assign_stages` would put it on.
std::vector<int> first_stages(const Ir& ir);

// An unmarked node takes the latest stage among its marked ancestors. One with none is placed with
// its users, and copied where several stages need it; a parameter is instead owned by the first.
Rewritten assign_stages(const Ir& ir);

}  // namespace shardwright::internal
