#include "parallel/step/decisions.h"

#include "core/graph/marks.h"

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
  return "replicated";
}

}  // namespace

void record_decisions(const StepGraph& graph, Planned& planned) {
  const Ir& ir = *graph.ir;
  for (const Node& node : planned.graph->nodes) {
    for (const int output : node.outputs) {
      const int value = graph.user_values[output];
      if (value < 0) continue;
      const Node& made = ir.producer(value);
      const Assigned& assigned = graph.shardings[ir.values[value].node];
      const TensorLayout layout =
          output_layout(*assigned.rule, assigned.sharding, value - made.outputs[0]);
      planned.places[output] = {made.origin.stage, layout};
      // Constant numbers would only crowd the printed plan.
      if (output != node.outputs[0] || (node.op->is(SourceKind::kFill) && layout.dims.empty()))
        continue;
      const int number = planned.graph->values[output].node;
      if (graph.folded[number]) continue;
      const bool marked =
          obeys_marks(planned.options) && node.marks && !node.marks->in_strategy.empty();
      std::string reason = marked && node.marks->searched
                               ? "chosen by the planner"
                               : explain(marked ? Reason::kMarked : assigned.reason);
      if (node.stand_in.value_or(-1) >= 0) reason += ", folded";
      if (graph.expansions.contains(node.origin.name))
        reason += ", runs as " + graph.expansions.at(node.origin.name);
      planned.decisions.push_back({number, node.origin.name, shown_name(*node.op, node.attrs),
                                   made.origin.stage, layout, node.origin.recompute, reason,
                                   node.marks ? describe(*node.marks) : ""});
    }
  }
}

void record_inputs(const SpmdGraph& spmd, const std::vector<IdRange>& offset_ranges,
                   Planned& planned) {
  for (const SpmdPort& port : spmd.ports) {
    if (port.kind != PortKind::kFeed || port.name.starts_with('$')) continue;
    planned.inputs[port.name] = planned.graph->type(planned.graph->sources.at(port.name));
  }
  planned.id_ranges = find_id_ranges(planned);
  planned.id_ranges.insert(planned.id_ranges.end(), offset_ranges.begin(), offset_ranges.end());
  for (const IdRange& range : planned.id_ranges) {
    const auto constant = planned.graph->arrays.find(range.input);
    if (constant == planned.graph->arrays.end()) continue;
    check_ids(planned, range.input, *constant->second, "its constant indices");
  }
}

}  // namespace shardwright::internal
