// Side plans: other tensors of a planned graph, computed from the parameters of a running plan, its
// host. A side plan has the host's ranks and stages, has each of the host's parameters just where
// the host does, and has no backward pass and no update.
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

// `graph` begins with the host's. With `training`, dropout is on, with the masks of a step.
Plan plan_evaluation(const Plan& training_plan, std::shared_ptr<const Ir> graph,
                     std::vector<int> outputs, bool training);

// The pass that makes one: keeps only what `roots` need, and puts it on the host's stages and the
// parameters in the host's layouts. `assignment` becomes that of the result.
Rewritten fit_to_training_plan(const PlanData& training_plan, int virtual_stages, const Ir& ir,
                               const std::vector<int>& roots, Assignment& assignment);

}  // namespace shardwright::internal
