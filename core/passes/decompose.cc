#include <algorithm>

#include "core/passes/passes.h"

namespace shardwright::internal {
namespace {

bool is_chosen(const Op& op, Decomposition which) {
  if (!op.decomposes()) return false;
  return which == Decomposition::kAll || op.is(kMatrix) ||
         (which == Decomposition::kNoGradient && !op.gradient_fn && !op.is(kDetached));
}

Rewritten decompose_one_level(Ir& ir, Decomposition which) {
  Rewriter rewriter(ir);
  for (Node& node : ir.nodes) {
    if (is_chosen(*node.op, which)) {
      rewriter.replace(node, node.op->composite_fn(rewriter.begin(node), node.attrs));
    } else if (node.op->is(kSource) && node.origin.name == kStepInput) {
      rewriter.replace(node, {step_of(rewriter.ir())});
    } else {
      rewriter.take(std::move(node), ir.values);
    }
  }
  return rewriter.finish();
}

}  // namespace

bool has_composites(const Ir& ir, Decomposition which) {
  return std::any_of(ir.nodes.begin(), ir.nodes.end(),
                     [which](const Node& node) { return is_chosen(*node.op, which); });
}

Rewritten decompose_composites(Ir ir, Decomposition which) {
  Rewritten result = decompose_one_level(ir, which);
  while (has_composites(*result.ir, which)) {
    const Rewritten next = decompose_one_level(*result.ir, which);
    for (int& value : result.map) value = next.map[value];
    result.ir = next.ir;
  }
  return result;
}

}  // namespace shardwright::internal
