#include "core/passes/rewriter.h"

namespace shardwright::internal {

Rewriter::Rewriter(const Ir& from)
    : from_(from), result_{std::make_shared<Ir>(), std::vector<int>(from.values.size(), -1)} {
  result_.ir->seed = from.seed;
  result_.ir->nodes.reserve(from.nodes.size() + from.nodes.size() / 8);
  result_.ir->values.reserve(from.values.size() + from.values.size() / 8);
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

void Rewriter::take(Node&& node, std::vector<Value>& values) {
  Ir& to = *ir();
  for (int& input : node.inputs) input = result_.map[input];
  if (node.like >= 0) node.like = result_.map[node.like];
  for (int& output : node.outputs) {
    to.values.push_back({std::move(values[output].type), static_cast<int>(to.nodes.size())});
    output = result_.map[output] = static_cast<int>(to.values.size()) - 1;
  }
  if (node.op->is(kSource) && node.attrs.contains("name")) {
    to.sources[attr<std::string>(node.attrs, "name")] = node.outputs[0];
  }
  to.nodes.push_back(std::move(node));
}

void Rewriter::replace(const Node& node, const Tensors& outputs) {
  for (size_t k = 0; k < outputs.size(); ++k) {
    result_.map[node.outputs[k]] = TensorAccess::value(outputs[k]);
  }
}

}  // namespace shardwright::internal
