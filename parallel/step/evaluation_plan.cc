#include "parallel/step/evaluation_plan.h"

#include <algorithm>
#include <map>

#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

using Places = std::map<std::string_view, std::pair<int, const TensorLayout*>>;

Places places_of_parameters(const PlanData& plan) {
  Places places;
  for (int stage = 0; stage < std::ssize(plan.stages); ++stage) {
    for (const Port& port : plan.stages[stage].ports) {
      if (port.kind == PortKind::kParameter) places[port.name] = {stage, &port.layout};
    }
  }
  return places;
}

std::vector<bool> needed_nodes(const Ir& ir, const std::vector<int>& roots) {
  std::vector<bool> needed(ir.nodes.size());
  for (int root : roots) needed[ir.values[root].node] = true;
  for (size_t n = ir.nodes.size(); n-- > 0;) {
    if (!needed[n]) continue;
    for (int input : ir.nodes[n].inputs) needed[ir.values[input].node] = true;
    if (ir.nodes[n].like >= 0) needed[ir.values[ir.nodes[n].like].node] = true;
  }
  return needed;
}

}  // namespace

Plan with_every_parameter(const Plan& plan) {
  const Planned& planned = PlanAccess::get(plan);
  const Places held = places_of_parameters(*planned.data);
  std::vector<int> unused;
  for (const auto& [name, value] : planned.graph->sources) {
    if (is_variable(planned.graph->producer(value)) && !held.contains(name))
      unused.push_back(value);
  }
  if (unused.empty()) return plan;

  // Their marks were not part of the plan, and need not suit it.
  const auto graph = std::make_shared<Ir>(*planned.graph);
  for (int value : unused) graph->nodes[graph->values[value].node].marks = nullptr;
  unused.insert(unused.begin(), planned.outputs.begin(), planned.outputs.end());
  return make_plan(graph, std::move(unused), planned.options, planned.live_graph);
}

std::shared_ptr<const Ir> extended(const Ir& earlier, const Ir& later) {
  const auto graph = std::make_shared<Ir>(later);
  std::copy(earlier.nodes.begin(), earlier.nodes.end(), graph->nodes.begin());
  return graph;
}

Plan plan_evaluation(const Plan& training_plan, std::shared_ptr<const Ir> graph,
                     std::vector<int> outputs, bool training) {
  const Planned& planned = PlanAccess::get(training_plan);
  const Evaluation evaluation{planned.data, outputs.size(), training};
  outputs.insert(outputs.end(), planned.outputs.begin(), planned.outputs.end());
  PlanOptions options = planned.options;
  options.optimizer.reset();
  options.clip_norm = 0;
  if (options.num_micro_batches > 1) {
    try {
      return make_plan(graph, outputs, options, planned.live_graph, evaluation);
    } catch (const PlanError&) {
      // These outputs may need the batch in one piece, though the training plan's do not.
      options.num_micro_batches = 1;
    }
  }
  return make_plan(std::move(graph), std::move(outputs), options, planned.live_graph, evaluation);
}

RewrittenWithShardings fit_to_training_plan(const PlanData& training_plan, int virtual_stages,
                                            const Ir& ir, const std::vector<int>& roots,
                                            Assignment assignment) {
  const std::vector<bool> needed = needed_nodes(ir, roots);
  const Places places = places_of_parameters(training_plan);
  const int last_stage = static_cast<int>(training_plan.stages.size()) * virtual_stages - 1;
  Rewriter rewriter(ir);
  Assignment remaining;
  for (size_t n = 0; n < ir.nodes.size(); ++n) {
    if (!needed[n]) continue;
    const Node& node = ir.nodes[n];
    Assigned& assigned = remaining.emplace_back(std::move(assignment[n]));
    const Tensors inputs = rewriter.begin(node);
    int& stage = rewriter.ir()->origin->stage;
    stage = std::min(stage, last_stage);
    const auto place =
        node.op->is(kSource) ? places.find(attr<std::string>(node.attrs, "name")) : places.end();
    if (place != places.end()) {
      stage = place->second.first;
      const std::vector<DimLayout>& dims = place->second.second->dims;
      for (size_t d = 0; d < dims.size(); ++d)
        assigned.sharding[assigned.rule->outputs[0][d][0]] = dims[d];
    }
    rewriter.replace(node, rewriter.copy(node, inputs));
  }
  return {rewriter.finish(), std::move(remaining)};
}

}  // namespace shardwright::internal
