// The passes, in order: from a user's graph to a checked plan.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "core/graph/marks.h"
#include "core/op/registry.h"
#include "core/passes/batch/sample_loops.h"
#include "core/passes/batch/sample_subsets.h"
#include "core/passes/batch/sample_wise.h"
#include "core/passes/expansions.h"
#include "core/passes/passes.h"
#include "parallel/cost/cluster.h"
#include "parallel/explain/waste.h"
#include "parallel/optimize/buckets.h"
#include "parallel/optimize/loss_gradient.h"
#include "parallel/optimize/overlap.h"
#include "parallel/optimize/recompute.h"
#include "parallel/optimize/rematerialize.h"
#include "parallel/optimize/weight_cache.h"
#include "parallel/pipeline/stages.h"
#include "parallel/plan/evaluation_plan.h"
#include "parallel/plan/programs.h"
#include "parallel/plan/step_outputs.h"
#include "parallel/planned.h"
#include "parallel/predication/predication.h"
#include "parallel/sharding/constraints.h"
#include "parallel/sharding/zero.h"

namespace shardwright::internal {
namespace {

std::string explain(Reason reason) {
  switch (reason) {
    case Reason::kMarked:
      return "marked";
    case Reason::kBatchParallel:
      return "batch-parallel";
    case Reason::kFollowsInputs:
      return "follows its inputs";
    case Reason::kFollowsUsers:
      return "follows its users";
    case Reason::kReplicated:
      break;
  }
  return "nothing cuts it";
}

// What gives micro-batches to work that takes rows across them. Each remedy can repeat work, so it
// is tried only if those before it have failed.
enum class Remedy : uint8_t { kNone, kPushSelections, kPredicate };

class Planner {
 public:
  explicit Planner(Planned& planned)
      : planned_(planned),
        options_(planned.options),
        training_(planned.evaluation ? planned.evaluation->training
                                     : options_.optimizer.has_value()),
        user_values_(planned.graph->values.size()) {
    std::iota(user_values_.begin(), user_values_.end(), 0);
  }

  // It gives up if the remedy changes nothing.
  bool run(Remedy remedy) {
    PlanData data{.device = options_.device, .micro_batches = options_.num_micro_batches};
    begin(simplify(*planned_.graph, planned_.outputs, training_));
    apply_mode();
    if ((options_.devices > 1 || data.micro_batches > 1) &&
        !follow_samples(remedy == Remedy::kPushSelections))
      return false;
    const auto [pipeline_ranks, virtual_stages] = pipeline_shape();
    const Pipeline pipeline{pipeline_ranks, virtual_stages, data.micro_batches,
                            options_.pipeline_schedule};
    planned_.options.virtual_stages =
        virtual_stages > 1 ? virtual_stages : std::min(options_.virtual_stages, 1);
    data.stage_ranks = options_.devices / pipeline_ranks;
    if (pipeline_ranks * virtual_stages > 1 || planned_.evaluation) {
      advance(assign_stages(*ir_));
    } else {
      for (Node& node : ir_->nodes) node.origin.stage = 0;
    }
    Constrained constrained = constraint(data.stage_ranks);
    planned_.warnings.insert(planned_.warnings.end(), constrained.warnings.begin(),
                             constrained.warnings.end());
    advance(std::move(constrained.graph));
    expose_samples();
    expansions_ = choose_expansions(*ir_, options_.device, options_.precision,
                                    largest_fused_head(options_), options_.expansions);
    planned_.warnings.insert(planned_.warnings.end(), expansions_.warnings.begin(),
                             expansions_.warnings.end());
    decompose(Decomposition::kMatmuls);
    advance(apply_precision(std::move(*ir_), options_.precision));
    if (options_.optimizer) {
      decompose(Decomposition::kNoGradient);
      add_training();
    }
    decompose(Decomposition::kAll);
    advance(drop_unused(std::move(*ir_), result_values(), training_));

    Assignment assignment;
    if (remedy == Remedy::kPredicate) {
      std::optional<Predicated> predicated =
          predicate_micro_batches(*ir_, propagate_micro_batches(*ir_, data.micro_batches),
                                  data.micro_batches, result_values(), training_);
      if (!predicated) return false;
      advance(std::move(predicated->graph));
      planned_.notes.push_back(std::move(predicated->note));
      assignment = propagate_ranks(*ir_, predicated->by_micro_batch, constrained.constraints,
                                   data.stage_ranks);
    } else {
      assignment =
          propagate_shardings(*ir_, constrained.constraints, data.stage_ranks, data.micro_batches);
    }
    if (options_.zero > 0) shard_storage(*ir_, assignment, options_.zero, options_.zero_group);
    if (planned_.evaluation) {
      planned_.outputs.resize(planned_.evaluation->outputs);
      results_.resize(planned_.evaluation->outputs);
      advance(fit_to_training_plan(*planned_.evaluation->training_plan, virtual_stages, *ir_,
                                   result_values(), assignment));
    }
    record_decisions(assignment);
    if (!planned_.evaluation) {
      for (std::string& warning :
           describe_waste(*ir_, assignment, pipeline_ranks, data.stage_ranks, data.micro_batches))
        planned_.warnings.push_back(std::move(warning));
    }
    flag_rematerialized(*ir_, assignment);
    if (std::any_of(ir_->nodes.begin(), ir_->nodes.end(),
                    [](const Node& node) { return node.origin.recompute; })) {
      Recomputed recomputed = add_recomputation(*ir_, assignment);
      advance(std::move(recomputed.graph));
      assignment = std::move(recomputed.assignment);
    }
    fold_stages(*ir_, pipeline);
    SpmdGraph spmd =
        partition(*ir_, assignment, results_,
                  {data.stage_ranks, data.micro_batches, virtual_stages, options_.zero});
    if (options_.optimizer && options_.precision == Precision::kBf16Mixed)
      cache_bf16_weights(spmd, pipeline_ranks, data.micro_batches);
    // A deferred gradient of the last product's weight needs all its rows.
    if (!pipeline.defers()) delay_last_matmul(spmd, virtual_stages);
    advance_loss_gradient(spmd, virtual_stages);
    if (pipeline.defers()) defer_weight_gradients(spmd, virtual_stages);
    TaskGraph tasks = group_tasks(spmd, pipeline_ranks);
    overlap_weight_gradients(spmd, tasks);
    // MPI has no way to run several collectives as one.
    if (options_.device == DeviceKind::kCuda) fill_buckets(spmd, tasks);
    const auto order = order_tasks(tasks, pipeline);
    const Target target{options_.device, options_.fused_attention, options_.deterministic,
                        options_.precision == Precision::kBf16Mixed, largest_fused_head(options_)};
    for (std::string& warning : build_programs(spmd, tasks, order, target, data)) {
      planned_.warnings.push_back(std::move(warning));
    }
    if (!planned_.is_trial) check_plan(data);
    record_inputs(spmd);
    planned_.data = std::make_shared<const PlanData>(std::move(data));
    return true;
  }

 private:
  void begin(Simplified simplified) {
    advance(std::move(simplified.graph));
    for (int output : simplified.outputs)
      results_.push_back({PortKind::kOutput, output_name(results_.size()), output});
    if (options_.optimizer) writes_ = std::move(simplified.writes);
    folded_ = std::move(simplified.folded);
  }

  void advance(Rewritten next) {
    for (Write& write : writes_) write.value = next.map[write.value];
    for (int& value : user_values_) value = value < 0 ? -1 : next.map[value];
    for (SpmdPort& result : results_) result.value = next.map[result.value];
    ir_ = std::move(next.ir);
  }

  void decompose(Decomposition which) {
    if (has_composites(*ir_, which)) advance(decompose_composites(std::move(*ir_), which));
  }

  std::vector<int> results_and_writes() const {
    std::vector<int> roots;
    for (const SpmdPort& result : results_) roots.push_back(result.value);
    for (const Write& write : writes_) roots.push_back(write.value);
    return roots;
  }

  bool follow_samples(bool pushes_selections) {
    const Constants& constants = planned_.graph->arrays;
    BatchTrace trace = trace_batch(*ir_, constants);
    const auto take = [&](Rewritten next) {
      advance(std::move(next));
      trace = trace_batch(*ir_, constants);
    };
    if (auto rolled = reroll_sample_loops(*ir_, trace, constants, results_and_writes(), training_))
      take(std::move(*rolled));
    // Each round finds the selections from what the last one selected.
    constexpr int kMostRounds = 8;
    bool has_pushed = false;
    for (int round = 0; round < kMostRounds; ++round) {
      std::optional<Rewritten> next = start_batches(*ir_, trace);
      if (!next && pushes_selections) {
        next = push_up_selections(*ir_, trace, constants, results_and_writes(), training_);
        has_pushed |= next.has_value();
      }
      if (!next) break;
      take(std::move(*next));
    }
    if (pushes_selections && !has_pushed) return false;
    mark_sample_wise(*ir_, trace);
    return true;
  }

  // Ranks can exchange any rows, so only micro-batches need offsets to stay within their samples.
  void expose_samples() {
    if (!has_sample_wise(*ir_)) return;
    SampleWiseDecomposed decomposed = decompose_sample_wise(*ir_, options_.num_micro_batches > 1);
    advance(std::move(decomposed.graph));
    for (const auto& [lookup, input, allowed] : decomposed.assumed) {
      const std::string rule =
          describe(lookup) + ": with micro-batches, a sample may index only its own rows";
      planned_.notes.push_back(fmt::format("{}, which is checked when \"{}\" is fed", rule, input));
      offset_ranges_.push_back({input, rule, allowed.begin, allowed.end});
    }
  }

  void apply_mode() {
    if (options_.mode != Mode::kDataParallel && options_.mode != Mode::kStandAlone) return;
    planned_.options.virtual_stages = 0;
    bool ignored = false;
    for (Node& node : ir_->nodes) {
      ignored |= node.marks && (node.marks->stage >= 0 || !node.marks->in_strategy.empty());
      node.marks = nullptr;
    }
    if (!ignored) return;
    planned_.warnings.push_back(fmt::format(
        "the mode {} ignores the graph's shard and set_stage marks; semi_auto obeys them",
        options_.mode == Mode::kDataParallel ? "data_parallel" : "stand_alone"));
  }

  std::pair<int, int> pipeline_shape() const {
    if (planned_.evaluation) {
      return {planned_.evaluation->training_plan->stages.size(),
              std::max(options_.virtual_stages, 1)};
    }
    if (!planned_.one_stage) return count_pipeline_ranks(*ir_, options_);
    check_stages(*ir_);
    return {1, 1};
  }

  // A strategy that would fit all the devices is at odds with the mark that makes the last stage.
  Constrained constraint(int stage_ranks) {
    try {
      return constrain_marks(std::move(*ir_), stage_ranks);
    } catch (const DevicesDoNotFit& error) {
      const Node* last = nullptr;
      for (const Node& node : planned_.graph->nodes) {
        if (node.marks && node.marks->stage > (last == nullptr ? 0 : last->marks->stage))
          last = &node;
      }
      if (last == nullptr || stage_ranks == options_.devices) throw;
      throw DevicesDoNotFit(fmt::format(
          "{} A stage has {} of the {} devices because of set_stage({}) at {}.", error.what(),
          stage_ranks, options_.devices, last->marks->stage, describe(last->origin)));
    }
  }

  void add_training() {
    const int loss = results_[0].value;
    const std::vector<Gradient> gradients = differentiate(ir_, loss);
    if (gradients.empty()) {
      throw PlanError(
          describe(ir_->producer(loss).origin) +
          ": the loss depends on no trainable parameter, so there is nothing to train. Plan "
          "with no optimizer to compute it.");
    }
    name_untrained(gradients);
    const StepScalars scalars =
        add_optimizer(ir_, loss, gradients, writes_, *options_.optimizer, options_.clip_norm);
    results_.push_back({PortKind::kOutput, std::string(kLossOutput), scalars.loss});
    results_.push_back({PortKind::kOutput, std::string(kUpdatedOutput), scalars.updated});
    results_.push_back({PortKind::kOutput, std::string(kGradNormOutput), scalars.grad_norm});
    results_.push_back(
        {PortKind::kOutput, std::string(kLearningRateOutput), scalars.learning_rate});
    for (const Gradient& gradient : gradients) {
      results_.push_back(
          {PortKind::kGradient, ir_->producer(gradient.parameter).origin.name, gradient.value});
    }
    if (!writes_.empty())
      advance(add_stores(*ir_, std::exchange(writes_, {}), scalars.checked_norm));
  }

  void name_untrained(const std::vector<Gradient>& gradients) {
    std::set<int> trained;
    for (const Gradient& gradient : gradients) trained.insert(gradient.parameter);
    std::vector<std::string_view> names;
    for (const Node& node : ir_->nodes) {
      if (node.op->name == "Parameter" && attr<bool>(node.attrs, "trainable") &&
          !trained.contains(node.outputs[0]))
        names.push_back(node.origin.name);
    }
    if (names.empty()) return;
    planned_.warnings.push_back(fmt::format(
        "no gradient reaches {} trainable parameter(s), so the optimizer will not change them: "
        "\"{}\". The loss does not depend on them, or does only through a detach or an integer. If "
        "that is meant, make them not trainable.",
        names.size(), fmt::join(names, "\", \"")));
  }

  std::vector<int> result_values() const {
    std::vector<int> values;
    for (const SpmdPort& result : results_) values.push_back(result.value);
    return values;
  }

  void record_decisions(const Assignment& assignment) {
    const bool obeys = options_.mode == Mode::kSemiAuto || options_.mode == Mode::kAuto;
    for (const Node& node : planned_.graph->nodes) {
      for (int output : node.outputs) {
        const int value = user_values_[output];
        if (value < 0) continue;
        const int n = ir_->values[value].node;
        const int stage = ir_->nodes[n].origin.stage;
        const TensorLayout layout = output_layout(*assignment[n].rule, assignment[n].sharding,
                                                  value - ir_->nodes[n].outputs[0]);
        planned_.places[output] = {stage, layout};
        // Numbers would only crowd the printed plan.
        if (output != node.outputs[0] || (node.op->name == "Full" && layout.dims.empty())) continue;
        if (folded_[planned_.graph->values[output].node]) continue;
        const bool marked = obeys && node.marks && !node.marks->in_strategy.empty();
        planned_.decisions.push_back(
            {planned_.graph->values[output].node, node.origin.name,
             shown_name(*node.op, node.attrs), stage, layout, node.origin.recompute,
             marked && node.marks->searched
                 ? "searched"
                 : explain(marked ? Reason::kMarked : assignment[n].reason),
             node.marks ? describe(*node.marks) : ""});
        if (node.stand_in.value_or(-1) >= 0) planned_.decisions.back().reason += ", folded";
        if (const auto chosen = expansions_.by_node.find(node.origin.name);
            chosen != expansions_.by_node.end())
          planned_.decisions.back().reason += ", runs as " + chosen->second;
      }
    }
  }

  void record_inputs(const SpmdGraph& spmd) {
    for (const SpmdPort& port : spmd.ports) {
      if (port.kind != PortKind::kFeed || port.name.starts_with('$')) continue;
      planned_.inputs[port.name] = planned_.graph->type(planned_.graph->sources.at(port.name));
    }
    planned_.id_ranges = find_id_ranges(planned_);
    planned_.id_ranges.insert(planned_.id_ranges.end(), offset_ranges_.begin(),
                              offset_ranges_.end());
    for (const IdRange& range : planned_.id_ranges) {
      const auto constant = planned_.graph->arrays.find(range.input);
      if (constant == planned_.graph->arrays.end()) continue;
      check_ids(planned_, range.input, *constant->second, "its constant indices");
    }
  }

  Planned& planned_;
  const PlanOptions& options_;
  bool training_;
  std::shared_ptr<Ir> ir_;
  std::vector<int> user_values_;  // For each of the user's values, the present one, or -1.
  std::vector<SpmdPort> results_;
  std::vector<Write> writes_;  // Those that have no Store yet.
  std::vector<bool> folded_;   // For each of the user's nodes.
  ExpansionChoices expansions_;
  std::vector<IdRange> offset_ranges_;
};

std::shared_ptr<Planned> plan_with_remedy(const Planned& request) {
  auto planned = std::make_shared<Planned>(request);
  try {
    if (Planner(*planned).run(Remedy::kPushSelections)) return planned;
  } catch (const Error&) {
    // Its message would be about a graph that the user did not write.
    planned = nullptr;
  }
  planned = std::make_shared<Planned>(request);
  return Planner(*planned).run(Remedy::kPredicate) ? planned : nullptr;
}

}  // namespace

int64_t largest_fused_head(const PlanOptions& options) {
  return largest_cudnn_head(options.gpu ? options.gpu->architecture : kDefaultArchitecture,
                            /*with_gradient=*/options.optimizer.has_value());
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
  auto planned = std::make_shared<Planned>(request);
  try {
    Planner(*planned).run(Remedy::kNone);
  } catch (const NeedsWholeBatch&) {
    planned = plan_with_remedy(request);
    if (!planned) throw;
  }
  return PlanAccess::make(std::move(planned));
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
