#include "core/passes/parameter_types.h"

#include "core/base/promotion.h"
#include "core/op/op.h"

namespace shardwright::internal {
namespace {

bool rounds_operand(const Node& node, size_t slot) {
  if (node.op->is(kLookup)) return slot == 0 && node.op->is(IndexedAccess::kGatherSlices);
  return slot < 2 && node.op->is(kMatrix) && node.op->is(kTakesWeights);
}

// For each value, whether all its readers, and those of its views, round it under mixed precision.
std::vector<bool> only_read_rounded(const Ir& graph) {
  std::vector<bool> rounded(graph.values.size(), true);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const bool is_view = node->op->is(kFree) && node->outputs.size() == 1;
    for (size_t slot = 0; slot < node->inputs.size(); ++slot) {
      if (is_view ? !rounded[node->outputs[0]] : !rounds_operand(*node, slot))
        rounded[node->inputs[slot]] = false;
    }
  }
  return rounded;
}

DType frozen_matrix_type(const Ir& graph, const std::string& name, Precision precision) {
  if (const auto stored = graph.stored_types.find(name); stored != graph.stored_types.end())
    return is_half(stored->second) ? stored->second : DType::kFloat32;
  const bool is_rounded = precision == Precision::kBf16Mixed && !graph.arrays.contains(name);
  return is_rounded ? DType::kBFloat16 : DType::kFloat32;
}

}  // namespace

ParameterTypes held_parameter_types(const Ir& graph, Precision precision) {
  ParameterTypes types;
  if (precision == Precision::kFp64) return types;
  std::vector<bool> rounded;
  for (const Node& node : graph.nodes) {
    if (!is_parameter(node)) continue;
    const auto& name = attr<std::string>(node.attrs, "name");
    const TensorType& type = graph.type(node.outputs[0]);
    DType held = type.dtype;
    if (is_trainable(node)) {
      held = widen(type.dtype);
    } else if (type.dtype == DType::kFloat32 && type.shape.size() > 1) {
      if (rounded.empty()) rounded = only_read_rounded(graph);
      if (rounded[node.outputs[0]]) held = frozen_matrix_type(graph, name, precision);
    }
    if (held != type.dtype) types[name] = held;
  }
  return types;
}

}  // namespace shardwright::internal
