// The passes over a step graph, in the order in which parallel/planner.cc runs them. Each applies
// an algorithm from core/passes or parallel/ to the graph, and keeps its other fields in step.
#pragma once

#include "core/passes/passes.h"
#include "parallel/pipeline/schedule.h"
#include "parallel/planned.h"
#include "parallel/step/step_graph.h"

namespace shardwright::internal::passes {

// What gives micro-batches to work that takes rows across them. Each remedy can repeat work, so it
// is tried only if those before it have failed.
enum class Remedy : uint8_t { kNone, kPushSelections, kPredicate };

// The part of the user's graph that the outputs need, with the marks that the mode obeys.
StepGraph simplify(const Planned& request);

// Moves a slice of the rows of large logits to before the matmul that gives them.
StepGraph slice_before_heads(StepGraph graph, const HeadChunkLimits& limits);

// Turns spelled-out attention and dense masks into the attention op and its description.
StepGraph recognize_attention(StepGraph graph, const Planned& request);

// Rewrites loops over the samples, and slices and joins of the batch, so that they can be sharded.
StepGraph follow_samples(StepGraph graph, const Planned& request, Remedy remedy);

// The pipeline that the marks ask for. It is no pass, but later passes need it.
Pipeline pipeline_of(const StepGraph& graph, const Planned& request);

StepGraph assign_stages(StepGraph graph, const Planned& request, const Pipeline& pipeline);

// Turns `shard` marks into sharding constraints.
StepGraph constrain(StepGraph graph, const Planned& request, int stage_ranks);

// Decomposes the nodes that `follow_samples` has marked.
StepGraph expose_samples(StepGraph graph, const Planned& request);

// Chooses how each node of a library is run.
StepGraph choose_expansions(StepGraph graph, const Planned& request);

// Gives parameters the types that they are held in, and casts the operands of matmuls under mixed
// precision.
StepGraph apply_precision(StepGraph graph, const Planned& request);

// Adds the backward pass, clipping and the optimizer's update.
StepGraph add_training(StepGraph graph, const Planned& request);

// Leaves only primitive ops, and only those that a result needs.
StepGraph decompose(StepGraph graph, const Planned& request);

// Gives every node a sharding.
StepGraph propagate(StepGraph graph, const Planned& request, int stage_ranks, Remedy remedy);

// Shards the storage of parameters, gradients and the optimizer's state.
StepGraph apply_zero(StepGraph graph, const Planned& request);

// For an evaluation plan: keeps its own outputs, and puts parameters where the training plan does.
StepGraph fit_to_training_plan(StepGraph graph, const Evaluation& evaluation,
                               const Pipeline& pipeline);

// Activation checkpointing, for the marked nodes and for those that are cheaper to compute again.
StepGraph recompute(StepGraph graph);

StepGraph fold_stages(StepGraph graph, const Pipeline& pipeline);

}  // namespace shardwright::internal::passes
