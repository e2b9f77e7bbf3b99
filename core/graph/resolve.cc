// Reads the marks that change what a node computes: its attributes, and a subclass's check_elim.
#include <fmt/format.h>

#include <algorithm>

#include "core/graph/marks.h"
#include "core/op/op.h"
#include "core/op/settings.h"

namespace shardwright::internal {
namespace {

[[noreturn]] void refuse(const Node& node, const std::string& why) {
  throw PlanError(describe(origin_of(node)) + ": " + why);
}

// Refuses to plan or save a graph from inside a check_elim that is being asked about it.
class Asking {
 public:
  Asking(const Ir& graph, const Node& node) {
    if (std::find(graphs().begin(), graphs().end(), &graph) != graphs().end()) {
      refuse(node,
             "a check_elim plans, runs or saves the graph that it is asked about. It may only look "
             "at its inputs' shapes and types.");
    }
    graphs().push_back(&graph);
  }
  Asking(const Asking&) = delete;
  Asking& operator=(const Asking&) = delete;
  ~Asking() { graphs().pop_back(); }

 private:
  static std::vector<const Ir*>& graphs() {
    thread_local std::vector<const Ir*> asked;
    return asked;
  }
};

// The user's code may add nodes and change marks, so nothing here refers into the graph meanwhile.
int ask(const std::shared_ptr<Ir>& graph, int n) {
  const Asking asking(*graph, graph->nodes[n]);
  const CheckElim function = graph->nodes[n].marks->check_elim;
  const std::optional<Tensor> answer = function(tensors_of(graph, graph->nodes[n].inputs));
  if (!answer) return -1;
  if (!*answer || TensorAccess::ir(*answer) != graph) {
    refuse(graph->nodes[n],
           "its check_elim gave a tensor that is not of this graph. Give one of its inputs, or "
           "another tensor that was made before it.");
  }
  check_stand_in(*graph, n, TensorAccess::value(*answer));
  return TensorAccess::value(*answer);
}

void update_attrs(Ir& graph, Node& node) {
  Attrs attrs = with_marked_settings(*node.op, node.attrs, *node.marks);
  if (attrs == node.attrs) return;
  std::shared_ptr<Ir> alone;
  try {
    alone = apply_alone({.op = node.op, .attrs = std::move(attrs)}, graph.types(node.inputs),
                        origin_of(node));
  } catch (const Error& error) {
    throw PlanError(fmt::format("{} (its attributes were changed after the call)", error.what()));
  }
  const Node& redone = alone->nodes.back();
  const Types types = alone->types(redone.outputs);
  const Types before = graph.types(node.outputs);
  const int saved = node.op->saved;
  if (!std::equal(types.begin(), types.end() - saved, before.begin(), before.end() - saved)) {
    refuse(node,
           fmt::format("with the attributes {} it gives {} result(s) of {}, but the graph was "
                       "built on {} of {}. Change them before the call.",
                       describe(redone.attrs), types.size() - saved, describe(types[0]),
                       before.size() - saved, describe(before[0])));
  }
  node.attrs = redone.attrs;
  node.body = redone.body;
  for (size_t k = 0; k < types.size(); ++k) graph.values[node.outputs[k]].type = types[k];
}

}  // namespace

void check_stand_in(const Ir& graph, int n, int value) {
  const Node& node = graph.nodes[n];
  if (node.outputs.size() - node.op->saved != 1 || node.op->is(kSource) ||
      !node.op->assigned.empty()) {
    refuse(node, "its check_elim gave a tensor, but only an op with one result can be folded");
  }
  if (value >= node.outputs[0]) {
    refuse(node,
           "its check_elim gave a tensor that was not made before it. Give one of its inputs, or "
           "another earlier tensor.");
  }
  const TensorType& wanted = graph.type(node.outputs[0]);
  if (graph.type(value) != wanted) {
    refuse(node, fmt::format("its check_elim gave a tensor of {}, but must give one of {}, like "
                             "its result, or none",
                             describe(graph.type(value)), describe(wanted)));
  }
}

std::shared_ptr<Ir> resolve_marks(const std::shared_ptr<Ir>& graph) {
  std::vector<std::pair<int, int>> answers;
  const auto count = static_cast<int>(graph->nodes.size());
  for (int n = 0; n < count; ++n) {
    const Node& node = graph->nodes[n];
    if (node.marks && node.marks->check_elim && node.op->assigned.empty()) {
      answers.emplace_back(n, ask(graph, n));
    }
  }
  auto copy = std::make_shared<Ir>(*graph);
  copy->scope.clear();
  copy->layer = -1;
  for (const auto& [n, value] : answers) copy->nodes[n].stand_in = value;
  for (Node& node : copy->nodes) {
    if (node.marks && !node.marks->attrs.empty()) update_attrs(*copy, node);
  }
  return copy;
}

}  // namespace shardwright::internal
