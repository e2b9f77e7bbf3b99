// The planner: the passes, in order, from a user's graph to a checked plan. Each goes from a value
// to a value, and `shardwright plan --dump-passes DIR` prints them all.
#include <fmt/format.h>

#include <utility>

#include "core/op/registry.h"
#include "parallel/chunking/chunk_losses.h"
#include "parallel/cost/cluster.h"
#include "parallel/explain/slow_nodes.h"
#include "parallel/explain/waste.h"
#include "parallel/optimize/buckets.h"
#include "parallel/optimize/channels_last.h"
#include "parallel/optimize/loss_gradient.h"
#include "parallel/optimize/overlap.h"
#include "parallel/optimize/weight_cache.h"
#include "parallel/pipeline/stages.h"
#include "parallel/planned.h"
#include "parallel/step/decisions.h"
#include "parallel/step/graph_passes.h"
#include "parallel/step/print.h"
#include "parallel/step/programs.h"

namespace shardwright::internal {
namespace {

using passes::Remedy;

// One run of the passes. Its three parts each end in another kind of value.
class Planner {
 public:
  // If `prints` is not null, it gets each pass's result.
  Planner(Planned request, Remedy remedy, std::vector<PassPrint>* prints)
      : planned_(std::move(request)), options_(planned_.options), remedy_(remedy), prints_(prints) {
    if (prints_ != nullptr) prints_->clear();
  }

  // It gives null if the remedy changes nothing.
  std::shared_ptr<Planned> run() {
    std::optional<StepGraph> graph = shard();
    if (!graph) return nullptr;
    SpmdGraph spmd = make_spmd(*graph);
    record_inputs(spmd, graph->offset_ranges, planned_);
    Programs programs = schedule(std::move(spmd));
    if (!planned_.is_trial) check_plan(programs.plan);

    planned_.data = std::make_shared<const PlanData>(std::move(programs.plan));
    add(planned_.notes, graph->notes);
    add(planned_.warnings, graph->warnings);
    add(planned_.slow_nodes, programs.slow_nodes);
    return std::make_shared<Planned>(std::move(planned_));
  }

 private:
  // The whole step as a graph for one device, with a stage and a sharding for each node.
  std::optional<StepGraph> shard() {
    StepGraph graph = after("simplify", passes::simplify(planned_));
    graph =
        after("slice_before_heads", passes::slice_before_heads(std::move(graph), chunk_limits()));
    graph = after("recognize_attention", passes::recognize_attention(std::move(graph), planned_));
    graph = after("follow_samples", passes::follow_samples(std::move(graph), planned_, remedy_));
    if (remedy_ == Remedy::kPushSelections && !graph.is_remedied) return std::nullopt;
    settle_pipeline(graph);
    graph = after("assign_stages", passes::assign_stages(std::move(graph), planned_, pipeline_));
    graph = after("constrain", passes::constrain(std::move(graph), planned_, stage_ranks_));
    graph = after("expose_samples", passes::expose_samples(std::move(graph), planned_));
    graph = after("choose_expansions", passes::choose_expansions(std::move(graph), planned_));
    graph = after("apply_precision", passes::apply_precision(std::move(graph), planned_));
    if (options_.optimizer)
      graph = after("add_training", passes::add_training(std::move(graph), planned_));
    graph = after("decompose", passes::decompose(std::move(graph), planned_));
    graph =
        after("propagate", passes::propagate(std::move(graph), planned_, stage_ranks_, remedy_));
    if (remedy_ == Remedy::kPredicate && !graph.is_remedied) return std::nullopt;
    if (options_.zero > 0)
      graph = after("apply_zero", passes::apply_zero(std::move(graph), planned_));
    if (planned_.evaluation) {
      planned_.outputs.resize(planned_.evaluation->outputs);
      graph = after("fit_to_training_plan", passes::fit_to_training_plan(
                                                std::move(graph), *planned_.evaluation, pipeline_));
    } else {
      add(graph.warnings, describe_waste(*graph.ir, graph.shardings, pipeline_.pipeline_ranks,
                                         stage_ranks_, pipeline_.micro_batches));
    }
    record_decisions(graph, planned_);
    graph = after("recompute", passes::recompute(std::move(graph)));
    return after("fold_stages", passes::fold_stages(std::move(graph), pipeline_));
  }

  // The graph that every rank of a stage runs, with its collectives.
  SpmdGraph make_spmd(const StepGraph& graph) {
    const auto [pipeline_ranks, virtual_stages, micro_batches, schedule] = pipeline_;
    SpmdGraph spmd =
        after("partition", partition(*graph.ir, graph.shardings, graph.results,
                                     {stage_ranks_, micro_batches, virtual_stages, options_.zero}));
    if (options_.optimizer && options_.precision == Precision::kBf16Mixed) {
      spmd = after("cache_bf16_weights",
                   cache_bf16_weights(std::move(spmd), pipeline_ranks, micro_batches));
    }
    planned_.slow_nodes = find_slow_nodes(spmd);
    spmd =
        after("chunk_losses", chunk_losses(std::move(spmd), chunk_limits(), planned_.slow_nodes));
    spmd = after("advance_loss_gradient", advance_loss_gradient(std::move(spmd), virtual_stages));
    if (pipeline_.defers())
      spmd =
          after("defer_weight_gradients", defer_weight_gradients(std::move(spmd), virtual_stages));
    return spmd;
  }

  // Each rank's kernels and transfers in order, and their places in its memory.
  Programs schedule(SpmdGraph spmd) {
    const Target target = target_of(options_);
    spmd = after("assign_channels_last", assign_channels_last(std::move(spmd)));
    TaskedGraph graph =
        after("group_tasks", group_tasks(std::move(spmd), pipeline_.pipeline_ranks));
    graph = after("overlap_weight_gradients", overlap_weight_gradients(std::move(graph)));
    if (target.groups_collectives) graph = after("fill_buckets", fill_buckets(std::move(graph)));
    const PipelineOrder order = after("order_tasks", order_tasks(graph.tasks, pipeline_));
    Programs programs = build_programs(graph, order, target, stage_ranks_, pipeline_.micro_batches,
                                       planned_.evaluation.has_value());
    programs.plan = after("build_programs", std::move(programs.plan));
    return programs;
  }

  HeadChunkLimits chunk_limits() const {
    return planned_.chunk_limits.value_or(target_of(options_).chunks);
  }

  void settle_pipeline(const StepGraph& graph) {
    if (!obeys_marks(options_)) options_.virtual_stages = 0;
    pipeline_ = passes::pipeline_of(graph, planned_);
    stage_ranks_ = options_.devices / pipeline_.pipeline_ranks;
    options_.virtual_stages = pipeline_.virtual_stages > 1 ? pipeline_.virtual_stages
                                                           : std::min(options_.virtual_stages, 1);
  }

  template <typename Result>
  Result after(const char* pass, Result result) {
    if (prints_ != nullptr) prints_->push_back({pass, describe(result)});
    return result;
  }

  template <typename Item>
  static void add(std::vector<Item>& to, const std::vector<Item>& more) {
    to.insert(to.end(), more.begin(), more.end());
  }

  Planned planned_;
  PlanOptions& options_;
  Remedy remedy_;
  std::vector<PassPrint>* prints_;
  Pipeline pipeline_;
  int stage_ranks_ = 1;
};

std::shared_ptr<Planned> run_with_remedy(const Planned& request, std::vector<PassPrint>* prints) {
  std::shared_ptr<Planned> planned;
  try {
    planned = Planner(request, Remedy::kPushSelections, prints).run();
  } catch (const Error&) {
    // Its message would be about a graph that the user did not write.
    planned = nullptr;
  }
  return planned ? planned : Planner(request, Remedy::kPredicate, prints).run();
}

std::shared_ptr<Planned> run_passes(const Planned& request, std::vector<PassPrint>* prints) {
  try {
    return Planner(request, Remedy::kNone, prints).run();
  } catch (const NeedsWholeBatch&) {
    std::shared_ptr<Planned> planned = run_with_remedy(request, prints);
    if (!planned) throw;
    return planned;
  }
}

}  // namespace

std::vector<PassPrint> print_passes(const Plan& plan) {
  const Planned& planned = PlanAccess::get(plan);
  std::vector<PassPrint> prints;
  run_passes({.options = planned.options,
              .one_stage = planned.one_stage,
              .graph = planned.graph,
              .outputs = planned.outputs},
             &prints);
  return prints;
}

Target target_of(const PlanOptions& options) {
  return make_target(options.device, options.gpu,
                     {.training = options.optimizer.has_value(),
                      .fused_attention = options.fused_attention,
                      .deterministic = options.deterministic,
                      .mixed_precision = options.precision == Precision::kBf16Mixed,
                      .tf32 = options.precision == Precision::kTf32});
}

void check_request(const Ir& graph, const std::vector<int>& outputs, const PlanOptions& options) {
  if (options.devices < 1 || options.devices > kMaxDevices) {
    throw ValueError(
        fmt::format("devices must be from 1 to {}, not {}", kMaxDevices, options.devices));
  }
  if (options.num_micro_batches < 1 || options.num_micro_batches > kMaxMicroBatches) {
    throw ValueError(fmt::format("num_micro_batches must be from 1 to {}, not {}", kMaxMicroBatches,
                                 options.num_micro_batches));
  }
  if (options.zero < 0 || options.zero > 3)
    throw ValueError(fmt::format("zero must be from 0 to 3, not {}", options.zero));
  if (options.zero_group < 0 ||
      (options.zero_group > 0 &&
       (options.zero == 0 || options.devices % options.zero_group != 0))) {
    throw ValueError(
        fmt::format("zero_group={} needs a zero of 1 to 3, and must divide the {} devices",
                    options.zero_group, options.devices));
  }
  if (options.virtual_stages < 0 || options.virtual_stages > kMaxVirtualStages) {
    throw ValueError(fmt::format("virtual_stages must be from 1 to {}, not {}", kMaxVirtualStages,
                                 options.virtual_stages));
  }
  if (options.optimizer_dtype != DType::kFloat32 && options.optimizer_dtype != DType::kBFloat16) {
    throw ValueError(fmt::format("optimizer_dtype must be float32 or bfloat16, not {}",
                                 to_string(options.optimizer_dtype)));
  }
  if (options.memory < 0)
    throw ValueError(fmt::format("memory must be a number of bytes, not {}", options.memory));
  if (options.gpu && (options.gpu->architecture < 1 || options.gpu->memory_bytes < 0)) {
    throw ValueError(fmt::format(
        "a gpu needs an architecture, such as 90 for sm_90, and bytes of memory, not {} and {}",
        options.gpu->architecture, options.gpu->memory_bytes));
  }
  const TensorType& loss = graph.type(outputs[0]);
  if (options.optimizer && (!loss.shape.empty() || !is_float(loss.dtype))) {
    throw PlanError(
        fmt::format("{}: a loss must be one float, but this is {}. Reduce it, as with mean().",
                    describe(graph.producer(outputs[0]).origin), describe(loss)));
  }
}

Plan fulfil(Planned request) {
  check_request(*request.graph, request.outputs, request.options);
  if (request.options.mode == Mode::kStandAlone) request.options.devices = 1;
  return PlanAccess::make(run_passes(request, nullptr));
}

Plan make_plan(std::shared_ptr<const Ir> graph, std::vector<int> outputs,
               const PlanOptions& options, std::weak_ptr<const Ir> live_graph,
               std::optional<Evaluation> evaluation) {
  return fulfil({.options = options,
                 .evaluation = std::move(evaluation),
                 .graph = std::move(graph),
                 .live_graph = std::move(live_graph),
                 .outputs = std::move(outputs)});
}

Plan make_forward_plan(const std::shared_ptr<const Ir>& graph, const std::vector<int>& outputs,
                       PlanOptions options) {
  options = with_gpu_of_cluster(std::move(options));
  options.optimizer.reset();
  try {
    return make_plan(graph, outputs, options);
  } catch (const DevicesDoNotFit&) {
    return fulfil({.options = options, .one_stage = true, .graph = graph, .outputs = outputs});
  }
}

}  // namespace shardwright::internal
