#include "parallel/step/graph_passes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "core/graph/marks.h"
#include "core/passes/attention/recognize.h"
#include "core/passes/batch/sample_loops.h"
#include "core/passes/batch/sample_subsets.h"
#include "core/passes/batch/sample_wise.h"
#include "core/passes/expansions.h"
#include "parallel/chunking/sliced_logits.h"
#include "parallel/optimize/recompute.h"
#include "parallel/optimize/rematerialize.h"
#include "parallel/pipeline/stages.h"
#include "parallel/plan/step_outputs.h"
#include "parallel/predication/predication.h"
#include "parallel/sharding/constraints.h"
#include "parallel/sharding/zero.h"
#include "parallel/step/evaluation_plan.h"

namespace shardwright::internal::passes {
namespace {

// Whether dropout is on, and buffers are written.
bool is_training(const Planned& request) {
  return request.evaluation ? request.evaluation->training : request.options.optimizer.has_value();
}

void append(std::vector<std::string>& to, const std::vector<std::string>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

StepGraph decomposed(StepGraph graph, Decomposition which) {
  if (!has_composites(*graph.ir, which)) return graph;
  Rewritten next = decompose_composites(std::move(*graph.ir), which);
  return rewritten(std::move(graph), std::move(next));
}

StepGraph without_marks(StepGraph graph, Mode mode) {
  bool had_some = false;
  for (Node& node : graph.ir->nodes) {
    had_some |= node.marks && (node.marks->stage >= 0 || !node.marks->in_strategy.empty());
    node.marks = nullptr;
  }
  if (had_some) {
    graph.warnings.push_back(fmt::format(
        "the mode {} ignores the graph's shard and set_stage marks; semi_auto obeys them",
        mode == Mode::kDataParallel ? "data_parallel" : "stand_alone"));
  }
  return graph;
}

// An evaluation plan takes the parameters as its training plan holds them.
ParameterTypes parameter_types_of(const Planned& request) {
  const Ir& graph = *request.graph;
  if (!request.evaluation) return held_parameter_types(graph, request.options.precision);
  ParameterTypes types;
  for (const Stage& stage : request.evaluation->training_plan->stages) {
    for (const Port& port : stage.ports) {
      if (port.kind == PortKind::kParameter &&
          port.dtype != graph.type(graph.sources.at(port.name)).dtype)
        types[port.name] = port.dtype;
    }
  }
  return types;
}

std::vector<std::string> warn_of_untrained(const Ir& ir, const std::vector<Gradient>& gradients) {
  std::set<int> trained;
  for (const Gradient& gradient : gradients) trained.insert(gradient.parameter);
  std::vector<std::string_view> names;
  for (const Node& node : ir.nodes) {
    if (is_trainable(node) && !trained.contains(node.outputs[0])) names.push_back(node.origin.name);
  }
  if (names.empty()) return {};
  return {fmt::format(
      "no gradient reaches {} trainable parameter(s), so the optimizer will not change them: "
      "\"{}\". The loss does not depend on them, or does only through a detach or an integer. If "
      "that is meant, make them not trainable.",
      names.size(), fmt::join(names, "\", \""))};
}

}  // namespace

StepGraph simplify(const Planned& request) {
  Simplified simplified = internal::simplify(*request.graph, request.outputs, is_training(request));
  StepGraph graph{.ir = std::move(simplified.graph.ir),
                  .user_values = std::move(simplified.graph.map),
                  .folded = std::move(simplified.folded)};
  for (const int output : simplified.outputs)
    graph.results.push_back({PortKind::kOutput, output_name(graph.results.size()), output});
  if (request.options.optimizer) graph.writes = std::move(simplified.writes);
  if (obeys_marks(request.options)) return graph;
  return without_marks(std::move(graph), request.options.mode);
}

StepGraph slice_before_heads(StepGraph graph, const HeadChunkLimits& limits) {
  std::optional<Rewritten> next =
      internal::slice_before_heads(*graph.ir, graph.results_and_writes(), limits);
  return next ? rewritten(std::move(graph), std::move(*next)) : std::move(graph);
}

StepGraph recognize_attention(StepGraph graph, const Planned& request) {
  const bool widens = request.options.precision == Precision::kFp64;
  std::optional<Recognized> found =
      internal::recognize_attention(graph.ir, graph.results_and_writes(), request.graph->arrays,
                                    widens ? BlindRows::kExactInFloat64 : BlindRows::kExact);
  return found ? rewritten(std::move(graph), std::move(found->graph)) : std::move(graph);
}

StepGraph follow_samples(StepGraph graph, const Planned& request, Remedy remedy) {
  if (request.options.devices == 1 && request.options.num_micro_batches == 1) return graph;
  const Constants& constants = request.graph->arrays;
  const bool training = is_training(request);
  BatchTrace trace = trace_batch(*graph.ir, constants);
  const auto take = [&](Rewritten next) {
    graph = rewritten(std::move(graph), std::move(next));
    trace = trace_batch(*graph.ir, constants);
  };
  if (auto rolled =
          reroll_sample_loops(*graph.ir, trace, constants, graph.results_and_writes(), training))
    take(std::move(*rolled));
  // A selection of rows may be taken from another, so this repeats until it finds none.
  constexpr int kMostNestedSelections = 8;
  for (int depth = 0; depth < kMostNestedSelections; ++depth) {
    std::optional<Rewritten> next = start_batches(*graph.ir, trace);
    if (!next && remedy == Remedy::kPushSelections) {
      next = push_up_selections(*graph.ir, trace, constants, graph.results_and_writes(), training);
      graph.is_remedied |= next.has_value();
    }
    if (!next) break;
    take(std::move(*next));
  }
  mark_sample_wise(*graph.ir, trace);
  return graph;
}

Pipeline pipeline_of(const StepGraph& graph, const Planned& request) {
  const PlanOptions& options = request.options;
  Pipeline pipeline{1, 1, options.num_micro_batches, options.pipeline_schedule};
  if (request.evaluation) {
    pipeline.pipeline_ranks = static_cast<int>(request.evaluation->training_plan->stages.size());
    pipeline.virtual_stages = std::max(options.virtual_stages, 1);
  } else if (request.one_stage) {
    check_stages(*graph.ir);
  } else {
    std::tie(pipeline.pipeline_ranks, pipeline.virtual_stages) =
        count_pipeline_ranks(*graph.ir, options);
  }
  return pipeline;
}

StepGraph assign_stages(StepGraph graph, const Planned& request, const Pipeline& pipeline) {
  if (pipeline.pipeline_ranks * pipeline.virtual_stages == 1 && !request.evaluation) {
    for (Node& node : graph.ir->nodes) node.origin.stage = 0;
    return graph;
  }
  Rewritten next = internal::assign_stages(*graph.ir);
  return rewritten(std::move(graph), std::move(next));
}

StepGraph constrain(StepGraph graph, const Planned& request, int stage_ranks) {
  Constrained constrained;
  try {
    constrained = constrain_marks(std::move(*graph.ir), stage_ranks);
  } catch (const DevicesDoNotFit& error) {
    // The strategy might fit all the devices, so the error also names the mark that divides them.
    const Node* last = nullptr;
    for (const Node& node : request.graph->nodes) {
      if (node.marks && node.marks->stage > (last == nullptr ? 0 : last->marks->stage))
        last = &node;
    }
    if (last == nullptr || stage_ranks == request.options.devices) throw;
    throw DevicesDoNotFit(fmt::format(
        "{} A stage has {} of the {} devices because of set_stage({}) at {}.", error.what(),
        stage_ranks, request.options.devices, last->marks->stage, describe(last->origin)));
  }
  graph.constraints = std::move(constrained.constraints);
  append(graph.warnings, constrained.warnings);
  return rewritten(std::move(graph), std::move(constrained.graph));
}

StepGraph expose_samples(StepGraph graph, const Planned& request) {
  if (!has_sample_wise(*graph.ir)) return graph;
  // Ranks can exchange any rows, so only micro-batches need offsets to stay within their samples.
  SampleWiseDecomposed exposed =
      decompose_sample_wise(*graph.ir, request.options.num_micro_batches > 1);
  for (const auto& [lookup, input, allowed] : exposed.assumed) {
    const std::string rule =
        describe(lookup) + ": with micro-batches, a sample may index only its own rows";
    graph.notes.push_back(fmt::format("{}, which is checked when \"{}\" is fed", rule, input));
    graph.offset_ranges.push_back({input, rule, allowed.begin, allowed.end});
  }
  return rewritten(std::move(graph), std::move(exposed.graph));
}

StepGraph choose_expansions(StepGraph graph, const Planned& request) {
  const PlanOptions& options = request.options;
  ExpansionChoices choices = internal::choose_expansions(*graph.ir, target_of(options),
                                                         options.precision, options.expansions);
  graph.expansions = std::move(choices.by_node);
  return graph;
}

StepGraph apply_precision(StepGraph graph, const Planned& request) {
  graph = decomposed(std::move(graph), Decomposition::kMatmuls);
  Rewritten next = hoist_matmul_scales(std::move(*graph.ir), graph.results_and_writes());
  graph = rewritten(std::move(graph), std::move(next));
  next = internal::apply_precision(std::move(*graph.ir), request.options.precision,
                                   parameter_types_of(request));
  return rewritten(std::move(graph), std::move(next));
}

StepGraph add_training(StepGraph graph, const Planned& request) {
  graph = decomposed(std::move(graph), Decomposition::kNoGradient);
  const int loss = graph.results[0].value;
  const std::vector<Gradient> gradients = differentiate(graph.ir, loss);
  if (gradients.empty()) {
    throw PlanError(describe(graph.ir->producer(loss).origin) +
                    ": the loss depends on no trainable parameter, so there is nothing to train. "
                    "Plan with no optimizer to compute it.");
  }
  append(graph.warnings, warn_of_untrained(*graph.ir, gradients));
  const StepScalars scalars =
      add_optimizer(graph.ir, loss, gradients, graph.writes, *request.options.optimizer,
                    request.options.clip_norm, request.options.optimizer_dtype);
  for (const auto& [name, value] : {std::pair(kLossOutput, scalars.loss),
                                    {kUpdatedOutput, scalars.updated},
                                    {kGradNormOutput, scalars.grad_norm},
                                    {kLearningRateOutput, scalars.learning_rate}})
    graph.results.push_back({PortKind::kOutput, std::string(name), value});
  for (const Gradient& gradient : gradients) {
    graph.results.push_back(
        {PortKind::kGradient, graph.ir->producer(gradient.parameter).origin.name, gradient.value});
  }
  if (graph.writes.empty()) return graph;
  Rewritten next = add_stores(*graph.ir, std::exchange(graph.writes, {}), scalars.checked_norm);
  return rewritten(std::move(graph), std::move(next));
}

StepGraph decompose(StepGraph graph, const Planned& request) {
  graph = decomposed(std::move(graph), Decomposition::kAll);
  Rewritten next = drop_unused(std::move(*graph.ir), graph.result_values(), is_training(request));
  return rewritten(std::move(graph), std::move(next));
}

StepGraph propagate(StepGraph graph, const Planned& request, int stage_ranks, Remedy remedy) {
  const int micro_batches = request.options.num_micro_batches;
  std::optional<Predicated> predicated;
  if (remedy == Remedy::kPredicate) {
    predicated =
        predicate_micro_batches(*graph.ir, propagate_micro_batches(*graph.ir, micro_batches),
                                micro_batches, graph.result_values(), is_training(request));
  }
  if (!predicated) {
    graph.shardings = propagate_shardings(*graph.ir, graph.constraints, stage_ranks, micro_batches);
    return graph;
  }
  graph = rewritten(std::move(graph), std::move(predicated->graph));
  graph.shardings =
      propagate_ranks(*graph.ir, predicated->by_micro_batch, graph.constraints, stage_ranks);
  graph.notes.push_back(std::move(predicated->note));
  graph.is_remedied = true;
  return graph;
}

StepGraph apply_zero(StepGraph graph, const Planned& request) {
  ShardedIr sharded = shard_storage({std::move(*graph.ir), std::move(graph.shardings)},
                                    {request.options.zero, request.options.zero_group});
  *graph.ir = std::move(sharded.ir);
  graph.shardings = std::move(sharded.assignment);
  return graph;
}

StepGraph fit_to_training_plan(StepGraph graph, const Evaluation& evaluation,
                               const Pipeline& pipeline) {
  graph.results.resize(evaluation.outputs);
  RewrittenWithShardings next =
      internal::fit_to_training_plan(*evaluation.training_plan, pipeline.virtual_stages, *graph.ir,
                                     graph.result_values(), std::move(graph.shardings));
  graph.shardings = std::move(next.assignment);
  return rewritten(std::move(graph), std::move(next.graph));
}

StepGraph recompute(StepGraph graph) {
  *graph.ir = flag_rematerialized(std::move(*graph.ir), graph.shardings);
  if (std::ranges::none_of(graph.ir->nodes, [](const Node& node) { return node.origin.recompute; }))
    return graph;
  RewrittenWithShardings next = add_recomputation(*graph.ir, graph.shardings);
  graph.shardings = std::move(next.assignment);
  return rewritten(std::move(graph), std::move(next.graph));
}

StepGraph fold_stages(StepGraph graph, const Pipeline& pipeline) {
  *graph.ir = internal::fold_stages(std::move(*graph.ir), pipeline);
  return graph;
}

}  // namespace shardwright::internal::passes
