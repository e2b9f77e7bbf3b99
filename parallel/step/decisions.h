// What the planner has decided, in terms of the graph that the user wrote.
#pragma once

#include "parallel/planned.h"
#include "parallel/step/step_graph.h"

namespace shardwright::internal {

// Fills in the `decisions` and `places` of `planned`, from a graph that has its shardings.
void record_decisions(const StepGraph& graph, Planned& planned);

// Fills in its `inputs` and `id_ranges`, and checks the graph's constant ids against those.
void record_inputs(const SpmdGraph& spmd, const std::vector<IdRange>& offset_ranges,
                   Planned& planned);

}  // namespace shardwright::internal
