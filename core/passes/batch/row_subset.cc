#include "core/passes/batch/row_subset.h"

#include <algorithm>

namespace shardwright::internal {
namespace {

// The extents of the indices that the nodes reduce, as a softmax does, or whose values they read as
// numbers, as a triangular mask does. A sharding rule allows both, since ranks can make up for
// them.
void list_coupled_extents(const Ir& ir, Shape& extents) {
  for (const Node& node : ir.nodes) {
    if (node.op->decomposes()) {
      list_coupled_extents(*decompose_alone(*node.op, ir.types(node.inputs), node.attrs).ir,
                           extents);
    } else if (node.body) {
      for (const Term& term : node.body->terms) {
        if (term.code == Code::kPosition) extents.push_back(node.body->extents[term.integer]);
        for (size_t i = 0; term.code == Code::kReduce && i < node.body->extents.size(); ++i) {
          if ((term.integer >> i & 1) != 0) extents.push_back(node.body->extents[i]);
        }
      }
    }
  }
}

// Tries the node on one more sample. Its result must grow by that sample, and no such index may.
bool takes_any_count(const Ir& ir, const Node& node, int output, const BatchAxis& axis,
                     const BatchAxes& inputs) {
  Types types = ir.types(node.inputs);
  Shape before;
  list_coupled_extents(*apply_alone(node, types, node.origin), before);
  for (size_t slot = 0; slot < types.size(); ++slot)
    types[slot].shape = with_sample_count(types[slot].shape, inputs[slot], axis.size + 1);
  const Shape result = with_sample_count(ir.type(output).shape, axis, axis.size + 1);
  try {
    const std::shared_ptr<Ir> larger =
        apply_alone({.op = node.op, .attrs = attrs_for_result(node, result)}, types, node.origin);
    Shape after;
    list_coupled_extents(*larger, after);
    const int same = larger->nodes.back().outputs[output - node.outputs[0]];
    return larger->type(same).shape == result && after == before;
  } catch (const ValueError&) {
    return false;  // Its attributes fix the number of samples.
  }
}

}  // namespace

std::optional<BatchAxes> sample_axes_of_inputs(const Ir& ir, const Node& node, int output,
                                               const BatchAxis& axis) {
  if (node.inputs.empty() || !node.op->assigned.empty()) return std::nullopt;
  if (node.op->is(kDropsOut)) return BatchAxes{axis};
  if (node.op->is(kKeepsOrder)) {
    const BatchAxis from = reshaped(axis, ir.type(output).shape, ir.type(node.inputs[0]).shape);
    return from ? std::optional(BatchAxes{from}) : std::nullopt;
  }
  const Rule rule = rule_of(ir, node);
  const BatchAxis index = in_indices(rule, rule.outputs[output - node.outputs[0]], axis);
  if (!index) return std::nullopt;
  BatchAxes inputs;
  for (const Rule::Dims& input : rule.inputs) inputs.push_back(in_operand(rule, input, index));
  return takes_any_count(ir, node, output, axis, inputs) ? std::optional(inputs) : std::nullopt;
}

Shape with_sample_count(Shape shape, const BatchAxis& axis, int64_t count) {
  if (axis) shape[axis.dim] = axis.outer * count * axis.inner;
  return shape;
}

Attrs attrs_for_result(const Node& node, const Shape& result) {
  Attrs attrs = node.attrs;
  if (node.op->is(Movement::kReshape) || node.op->is(Movement::kBroadcast)) attrs["shape"] = result;
  return attrs;
}

}  // namespace shardwright::internal
