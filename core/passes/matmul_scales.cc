// Moves the multiplication of a linear layer's result by a number to its input, if that is narrow.
#include <cmath>

#include "core/base/promotion.h"
#include "core/passes/passes.h"

namespace shardwright::internal {
namespace {

// The result is at least this many times as wide as the input.
constexpr int64_t kLeastWideningToHoist = 2;
// A factor within this of 1 cannot take an ordinary input out of its type's range.
constexpr double kLargestHoistedScale = 1024;

bool is_widening_layer(const Ir& ir, const Node& node) {
  if (weight_layout_of(node) == WeightLayout::kNone || node.inputs.size() != 2) return false;
  const TensorType& x = ir.type(node.inputs[0]);
  const TensorType& y = ir.type(node.outputs[0]);
  return is_parameter(ir.producer(node.inputs[1])) && is_float(x.dtype) && x.dtype == y.dtype &&
         x.dtype != DType::kFloat16 &&
         kLeastWideningToHoist * element_count(x.shape) <= element_count(y.shape);
}

bool is_moderate_scaling(const Node& node) {
  if (!node.op->is(Arithmetic::kMultiply) || node.inputs.size() != 1) return false;
  const double size = std::abs(real_of(node.attrs.at("other")));
  return size >= 1 / kLargestHoistedScale && size <= kLargestHoistedScale;
}

}  // namespace

Rewritten hoist_matmul_scales(Ir ir, const std::vector<int>& roots) {
  std::vector<int> reads(ir.values.size());
  for (int root : roots) ++reads[root];
  for (const Node& node : ir.nodes) {
    for (int input : node.inputs) ++reads[input];
  }
  std::vector<int> scaling_of(ir.nodes.size(), -1);  // For each matmul.
  std::vector<bool> is_hoisted(ir.nodes.size());
  for (int n = 0; n < std::ssize(ir.nodes); ++n) {
    const Node& node = ir.nodes[n];
    if (!is_moderate_scaling(node) || reads[node.inputs[0]] != 1 ||
        !is_widening_layer(ir, ir.producer(node.inputs[0])))
      continue;
    scaling_of[ir.values[node.inputs[0]].node] = n;
    is_hoisted[n] = true;
  }
  Rewriter rewriter(ir);
  for (size_t n = 0; n < ir.nodes.size(); ++n) {
    Node& node = ir.nodes[n];
    if (scaling_of[n] >= 0) {
      const Node& scaling = ir.nodes[scaling_of[n]];
      Tensors inputs = rewriter.begin(node);
      inputs[0] = rewriter.reapply({.op = scaling.op, .attrs = scaling.attrs}, {inputs[0]})[0];
      rewriter.replace(node, rewriter.copy(node, inputs));
    } else if (is_hoisted[n]) {
      // The Identity keeps the node's sharding constraint, if it has one.
      const Node same{.op = &builtin_op("Identity"), .constraint = node.constraint};
      rewriter.replace(node, rewriter.reapply(same, rewriter.begin(node)));
    } else {
      rewriter.take(std::move(node), ir.values);
    }
  }
  return rewriter.finish();
}

}  // namespace shardwright::internal
