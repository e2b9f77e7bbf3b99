#include "core/marks.h"

#include "core/op.h"

namespace shardwright::internal {

std::string name_of(const Node& node) {
  const std::string& given = node.origin.name;
  if (!node.marks || node.marks->instance_name.empty() || node.op->is(kSource)) return given;
  return given.substr(0, given.rfind('.') + 1) + node.marks->instance_name;
}

std::shared_ptr<const Ir> snapshot(const Ir& graph) {
  auto copy = std::make_shared<Ir>(graph);
  for (Node& node : copy->nodes) {
    node.origin.name = name_of(node);
    if (!node.marks) continue;
    node.marks = std::make_shared<Marks>(*node.marks);
    node.origin.recompute = node.marks->recompute.value_or(false);
  }
  return copy;
}

}  // namespace shardwright::internal
