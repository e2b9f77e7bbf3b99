#include "parallel/recipes/recipe.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/graph/marks.h"
#include "core/graph/parallel.h"
#include "parallel/plan/batch_sizes.h"
#include "parallel/recipes/layers.h"
#include "parallel/search/axis_roles.h"
#include "parallel/search/marking.h"
#include "parallel/search/meshes.h"
#include "parallel/search/search.h"

namespace shardwright::internal {
namespace {

bool has_shard_marks(const Ir& graph) {
  return std::ranges::any_of(
      graph.nodes, [](const Node& node) { return node.marks && !node.marks->in_strategy.empty(); });
}

bool has_stage_marks(const Ir& graph) {
  return std::ranges::any_of(graph.nodes,
                             [](const Node& node) { return node.marks && node.marks->stage > 0; });
}

// Whether a list asks for tensor, context or expert parallelism.
bool shards_layers(const Parallel& parallel) { return parallel.tp * parallel.cp * parallel.ep > 1; }

// Reads the options' `parallel`, over which their other explicit choices win.
Parallel parallel_of(const Planned& request) {
  const PlanOptions& options = request.options;
  if (options.mode == Mode::kDataParallel || options.mode == Mode::kStandAlone) {
    throw ValueError(
        fmt::format("parallel \"{}\" needs the mode semi_auto or auto", options.parallel));
  }
  const bool is_counted = options.devices != 1 || options.devices_given;
  if (is_counted && options.devices < 1) check_request(*request.graph, request.outputs, options);
  return parse_parallel(options.parallel, is_counted ? options.devices : 0,
                        batch_and_seq(*request.graph).first, fixed_choices(options));
}

// Removes `parallel` from the options, and remembers the request as it was.
Parallel take_parallel(Planned& request) {
  const Parallel parallel = parallel_of(request);
  request.original = std::make_shared<const Planned>(request);
  request.options.parallel.clear();
  request.options.devices = parallel.devices();
  return parallel;
}

// The choices that a search may not change.
Degrees fixed_for_search(const Parallel& parallel, const Ir& graph) {
  Degrees fixed = parallel.given;
  if (parallel.automatic) return fixed;
  // That is 1F1B where a pipeline rank has one stage. Zero bubble has to be asked for.
  if (!fixed.pipeline_schedule) fixed.pipeline_schedule = PipelineSchedule::kInterleaved;
  // Such a list only counts the devices, which the graph's own stages then share.
  if (parallel.pp == 1 && has_stage_marks(graph)) fixed.dp = fixed.pp = std::nullopt;
  return fixed;
}

// The graph's own stages are obeyed, so a list that names pp or shards layers must agree with them.
void check_marked_stages(int marked, const Parallel& parallel) {
  const int stages = parallel.pp * parallel.virtual_stages;
  if (marked == 0 || marked == stages || (parallel.pp == 1 && !shards_layers(parallel))) return;
  throw ValueError(
      fmt::format("the graph's set_stage marks make {} stage(s), but {} is {}. Change the "
                  "degrees, or remove the marks.",
                  marked, parallel.virtual_stages > 1 ? "pp*virtual" : "pp", stages));
}

// Marks a copy of the request's graph. It may settle the number of virtual stages.
std::shared_ptr<const Ir> marked_graph(const Planned& request, Parallel& parallel) {
  const SearchGraph graph = search_graph_of(*request.graph, request.outputs, request.options);
  ModelSizes sizes = sizes_of(graph);
  if (graph.marked_stages > 0) {
    sizes.layers = 0;
    if (parallel.pp > 1 && !parallel.given.virtual_stages)
      parallel.virtual_stages = std::max(graph.marked_stages / parallel.pp, 1);
  }
  parallel = fit_to_model(parallel, sizes);
  check_marked_stages(graph.marked_stages, parallel);

  const int stages = graph.marked_stages > 0 ? 1 : parallel.pp * parallel.virtual_stages;
  const LayerDivision layers = find_layers(graph, stages);
  ShardingCandidate shardings;
  if (shards_layers(parallel)) {
    shardings = shard_by_roles(graph, mesh_of_degrees(graph, parallel.given).mesh,
                               constraints_of(graph, parallel.devices() / parallel.pp));
  }
  return with_marks(*request.graph, marks_of(graph, {.shardings = &shardings,
                                                     .division = &layers.division,
                                                     .stage_starts = layers.stage_starts,
                                                     .recompute = parallel.recompute}));
}

// Turns a list into marks and options.
Planned with_recipe(Planned request, Parallel parallel) {
  PlanOptions& options = request.options;
  options.num_micro_batches = parallel.num_micro_batches;
  options.pipeline_schedule = parallel.pipeline_schedule;
  options.zero = parallel.zero;
  options.zero_group = parallel.zero_group;
  check_request(*request.graph, request.outputs, options);
  const bool degrees_describe_it =
      !has_shard_marks(*request.graph) && (parallel.pp > 1 || !has_stage_marks(*request.graph));
  // Data parallelism needs no marks: it is what the planner does with a graph that has none.
  if (parallel.dp < parallel.devices() || parallel.recompute != Recompute::kNone)
    request.graph = marked_graph(request, parallel);
  options.virtual_stages =
      parallel.pp > 1 ? parallel.virtual_stages : parallel.given.virtual_stages.value_or(0);
  if (degrees_describe_it) request.parallel = to_string(parallel);
  return request;
}

// A pipeline has several micro-batches by default, which some graphs refuse, as one with a batch
// norm does. Such a graph gets one micro-batch, unless the user has asked for more.
template <typename Make>
Plan plan_recipe(const Planned& request, Parallel parallel, const Make& make) {
  try {
    return make(with_recipe(request, parallel));
  } catch (const PlanError&) {
    const Degrees& given = parallel.given;
    if (parallel.num_micro_batches == 1 || given.num_micro_batches || given.micro_batch_size) throw;
  }
  parallel.num_micro_batches = 1;
  return make(with_recipe(request, parallel));
}

}  // namespace

Plan plan_request(Planned request) {
  if (request.options.parallel.empty()) {
    return request.options.mode == Mode::kAuto ? search_plan(std::move(request))
                                               : fulfil(std::move(request));
  }
  const Parallel parallel = take_parallel(request);
  if (!parallel.automatic && request.options.mode != Mode::kAuto)
    return plan_recipe(request, parallel, [](Planned marked) { return fulfil(std::move(marked)); });
  request.options.mode = Mode::kAuto;
  request.options.fixed = fixed_for_search(parallel, *request.graph);
  return search_plan(std::move(request));
}

Plan plan_within_memory(Planned request) {
  Plan plan = plan_request(std::move(request));
  // This refuses a cluster that is too small or of another kind of device, as a search has done.
  if (!PlanAccess::get(plan).search && !plan.options().cluster.empty()) cluster_of(plan.options());
  return require_memory(std::move(plan));
}

Planned forward_request_for(const std::vector<Tensor>& outputs, PlanOptions options) {
  options.optimizer.reset();
  Planned request = request_for(outputs, options);
  if (options.parallel.empty() && request.graph->devices != options.devices) {
    request.options.parallel.clear();
    request.options.devices = options.devices;
  }
  // The layout's micro-batches are for its loss, and these outputs may need the whole batch.
  if (options.parallel.empty()) request.options.fixed.num_micro_batches = options.num_micro_batches;
  return request;
}

Plan plan_forward_request(Planned request) {
  const auto make = [](const Planned& marked) {
    return make_forward_plan(marked.graph, marked.outputs, marked.options);
  };
  if (request.options.parallel.empty()) return make(request);
  const Parallel parallel = take_parallel(request);
  return parallel.automatic ? make(request) : plan_recipe(request, parallel, make);
}

Planned original_request(const Planned& planned) {
  Planned request{.options = planned.options,
                  .graph = planned.graph,
                  .live_graph = planned.live_graph,
                  .outputs = planned.outputs};
  if (planned.original) {
    request.options = planned.original->options;
    request.graph = planned.original->graph;
  } else if (planned.search) {
    request.options = planned.search->options;
    request.graph = planned.search->graph;
  }
  return request;
}

Planned original_request(const Planned& planned, int devices) {
  Planned request = original_request(planned);
  PlanOptions& options = request.options;
  if (!options.parallel.empty()) options.parallel = text_with_open_dp(parallel_of(request));
  options.devices = devices;
  options.devices_given = true;
  return request;
}

}  // namespace shardwright::internal
