#include "core/passes/passes.h"

namespace shardwright::internal {

Rewritten simplify(const Ir& ir, const std::vector<int>& roots, bool training) {
  std::vector<bool> live(ir.nodes.size());
  const auto need = [&](int value) { live[ir.values[value].node] = true; };
  for (int root : roots) need(root);
  for (size_t n = ir.nodes.size(); n-- > 0;) {
    const Node& node = ir.nodes[n];
    if (training && (node.op->name == "Parameter" || !node.op->overwritten.empty())) live[n] = true;
    if (!live[n]) continue;
    for (int input : node.inputs) need(input);
    if (node.like >= 0) need(node.like);
  }

  Rewriter rewriter(ir);
  for (size_t n = 0; n < ir.nodes.size(); ++n) {
    const Node& node = ir.nodes[n];
    if (!live[n]) continue;
    if (training || !node.op->is(kTrainingOnly)) {
      rewriter.keep(node);
      continue;
    }
    // An identity, so that the node's marks still hold.
    Node stand_in = node;
    stand_in.op = &builtin_op("Identity");
    rewriter.replace(node, rewriter.reapply(std::move(stand_in), {rewriter.begin(node)[0]}));
  }
  return rewriter.finish();
}

}  // namespace shardwright::internal
