#include "core/passes/rewriter.h"

namespace shardwright::internal {

Rewriter::Rewriter(const Ir& from)
    : from_(from), result_{std::make_shared<Ir>(), std::vector<int>(from.values.size(), -1)} {
  result_.ir->seed = from.seed;
  result_.ir->nodes.reserve(from.nodes.size());
}

Tensors Rewriter::begin(const Node& node) {
  ir()->origin = node.origin;
  std::vector<int> inputs = node.inputs;
  for (int& input : inputs) input = result_.map[input];
  return tensors_of(ir(), inputs);
}

Node Rewriter::rebound(Node node, const Tensors& inputs) const {
  node.inputs = values_of(inputs);
  node.origin = *ir()->origin;
  if (node.like >= 0) node.like = result_.map[node.like];
  return node;
}

Tensors Rewriter::copy(const Node& node, const Tensors& inputs) {
  return tensors_of(ir(), ir()->append(rebound(node, inputs), from_.types(node.outputs)));
}

Tensors Rewriter::reapply(Node node, const Tensors& inputs) {
  return apply(ir(), rebound(std::move(node), inputs));
}

void Rewriter::replace(const Node& node, const Tensors& outputs) {
  for (size_t k = 0; k < outputs.size(); ++k) {
    result_.map[node.outputs[k]] = TensorAccess::value(outputs[k]);
  }
}

}  // namespace shardwright::internal
