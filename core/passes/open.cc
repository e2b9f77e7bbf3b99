#include <algorithm>

#include "core/passes/passes.h"

namespace shardwright::internal {
namespace {

Rewritten open_one_level(const Ir& ir) {
  Rewriter rewriter(ir);
  for (const Node& node : ir.nodes) {
    if (node.op->opens()) {
      rewriter.replace(node, node.op->composite_fn(rewriter.begin(node), node.attrs));
    } else if (node.op->is(kSource) && node.origin.name == kStepInput) {
      rewriter.replace(node, {step_of(rewriter.ir())});
    } else {
      rewriter.keep(node);
    }
  }
  return rewriter.finish();
}

bool has_composite(const Ir& ir) {
  return std::any_of(ir.nodes.begin(), ir.nodes.end(),
                     [](const Node& node) { return node.op->opens(); });
}

}  // namespace

Rewritten open_composites(const Ir& ir) {
  Rewritten result = open_one_level(ir);
  while (has_composite(*result.ir)) {
    const Rewritten next = open_one_level(*result.ir);
    for (int& value : result.map) value = next.map[value];
    result.ir = next.ir;
  }
  return result;
}

}  // namespace shardwright::internal
