// What `parallel="dp=2,tp=2,pp=2"` means, for any graph and from every front: C++, Python and the
// command. It is the recipe of Megatron-LM, found from the graph's structure and never from names.
//
//   dp, ep, cp, tp, sp   become `shard` marks, chosen by parallel/search/axis_roles.h
//   pp, virtual          become `set_stage` marks between layers, found by layers.h
//   recompute            becomes `recompute` marks (activation checkpointing)
//   the rest             (micro-batches, the schedule and ZeRO) become the planner's options
//
// The marks go on a copy of the graph, which is then planned as any other. The user's own marks
// stay. In Mode::kAuto the search takes the same shardings, and makes the choices left open.
#pragma once

#include "parallel/planned.h"

namespace shardwright::internal {

// Plans a request as its `parallel` and its mode say. The plan may be past the options' memory: a
// search that finds nothing that fits returns its nearest miss.
Plan plan_request(Planned request);

// The same, but a plan that is past the options' memory is a PlanError.
Plan plan_within_memory(Planned request);

// A request with no optimizer, for `forward`. A layout that the graph carries applies only if it
// is for the options' device count.
Planned forward_request_for(const std::vector<Tensor>& outputs, PlanOptions options);

// Plans such a request with `make_forward_plan`. It searches nothing.
Plan plan_forward_request(Planned request);

// The request behind a plan, as it was before a recipe or a search marked the graph.
Planned original_request(const Planned& planned);

// The same for another number of devices, of which dp takes what the other degrees leave.
Planned original_request(const Planned& planned, int devices);

}  // namespace shardwright::internal
