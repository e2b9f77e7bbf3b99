// Evaluation plans: other tensors of a planned graph, computed from the parameters of a running
// training plan. An evaluation plan has that plan's ranks and stages, has each parameter just where
// that plan does, and has no backward pass and no update.
#pragma once

#include <memory>
#include <vector>

#include "core/passes/rewriter.h"
#include "parallel/plan.h"
#include "parallel/plan/plan_data.h"
#include "parallel/sharding/propagate.h"

namespace shardwright::internal {

// The plan itself, or else one like it that also holds the parameters that its outputs do not need.
Plan with_every_parameter(const Plan& plan);

// A snapshot of a graph, followed by the nodes that a later snapshot has gained.
std::shared_ptr<const Ir> extended(const Ir& earlier, const Ir& later);

// `graph` begins with the training plan's. With `training`, dropout is on, with the masks of a
// step.
Plan plan_evaluation(const Plan& training_plan, std::shared_ptr<const Ir> graph,
                     std::vector<int> outputs, bool training);

// The pass that makes an evaluation plan. It keeps only what `roots` need, puts that on the
// training plan's stages, and puts the parameters in that plan's layouts.
RewrittenWithShardings fit_to_training_plan(const PlanData& training_plan, int virtual_stages,
                                            const Ir& ir, const std::vector<int>& roots,
                                            Assignment assignment);

}  // namespace shardwright::internal
