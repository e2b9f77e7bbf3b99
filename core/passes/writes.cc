// Puts the values that assignments have computed in place. Until the update phase every variable
// keeps its old value, so no layout or schedule can move a write across a read.
#include <limits>
#include <map>

#include "core/passes/simplify.h"

namespace shardwright::internal {

Rewritten add_stores(const Ir& ir, const std::vector<Write>& writes, int grad_norm) {
  std::map<int, int> waiting;  // By variable.
  for (const Write& write : writes) waiting[ir.sources.at(write.variable)] = write.value;
  Rewriter rewriter(ir);
  std::map<int, Tensor> finite;  // By stage.
  const auto store = [&](int variable, int value) {
    const Origin& owner = ir.producer(variable).origin;
    Node node{.op = &builtin_op("Store"),
              .inputs = {variable, value, grad_norm},
              .origin = {.name = owner.name,
                         .op = owner.op,
                         .location = owner.location,
                         .role = Role::kOptimizer,
                         .stage = owner.stage},
              .like = variable};
    Tensors inputs = rewriter.begin(node);
    Tensor& apply = finite[owner.stage];
    if (!apply) apply = inputs[2] < std::numeric_limits<double>::infinity();
    inputs[2] = apply;
    rewriter.ir()->origin->role = Role::kUpdate;
    return rewriter.reapply(std::move(node), inputs)[0];
  };

  std::map<int, Tensor> stored;  // By variable.
  for (const Node& node : ir.nodes) {
    if (node.origin.role != Role::kUpdate) {
      rewriter.keep(node);
      continue;
    }
    // Every node of the optimizer's update reads what the graph has written.
    for (const int input : node.inputs) {
      if (const auto write = waiting.extract(input)) stored[input] = store(input, write.mapped());
    }
    Tensors inputs = rewriter.begin(node);
    for (size_t slot = 0; slot < inputs.size(); ++slot) {
      if (stored.contains(node.inputs[slot])) inputs[slot] = stored.at(node.inputs[slot]);
    }
    rewriter.replace(node, rewriter.copy(node, inputs));
  }
  for (const auto& [variable, value] : waiting) store(variable, value);
  return rewriter.finish();
}

}  // namespace shardwright::internal
