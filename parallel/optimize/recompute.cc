#include "parallel/optimize/recompute.h"

#include <algorithm>
#include <set>

namespace shardwright::internal {
namespace {

class Recomputer {
 public:
  Recomputer(const Ir& ir, const Assignment& assignment)
      : ir_(ir),
        assignment_(assignment),
        readers_(readers(ir)),
        rewriter_(ir),
        flagged_(ir.nodes.size()),
        again_(ir.values.size()) {}

  RewrittenWithShardings run() {
    for (int n = 0; n < std::ssize(ir_.nodes); ++n) {
      const Node& node = ir_.nodes[n];
      if (node.origin.role == Role::kForward) {
        // Keeping a view of a flagged value would keep the value.
        const bool is_view = is_free(ir_, node) && !node.inputs.empty() &&
                             is_recomputed(node, node.inputs[0]) && !forbids_recompute(node);
        flagged_[n] = !node.op->is(kSource) && (node.origin.recompute || is_view);
      }
      const bool backward = node.origin.role == Role::kBackward;
      if (backward) {
        for (int ancestor : missing_copies(node)) add_copy(ancestor);
      }
      rewriter_.replace(
          node, rewriter_.copy(node, backward ? recomputed_inputs(node) : rewriter_.begin(node)));
      result_.push_back(assignment_[n]);
    }
    return {rewriter_.finish(), std::move(result_)};
  }

 private:
  // Whether it gives the result of a primitive with recompute(False). The views that such a
  // primitive takes of its own inputs still follow the marks of those.
  bool forbids_recompute(const Node& node) const {
    return node.origin.no_recompute &&
           std::ranges::any_of(readers_[node.outputs[0]], [&](int reader) {
             return ir_.nodes[reader].origin.name != node.origin.name;
           });
  }

  bool is_recomputed(const Node& reader, int value) const {
    const Origin& origin = ir_.producer(value).origin;
    return flagged_[ir_.values[value].node] && origin.stage == reader.origin.stage &&
           (origin.segment < 0 || origin.segment == reader.origin.segment);
  }

  // The flagged nodes that `node` needs and that have no copy yet, in their order.
  std::set<int> missing_copies(const Node& node) const {
    std::set<int> missing;
    std::vector<const Node*> pending = {&node};
    while (!pending.empty()) {
      const Node& reader = *pending.back();
      pending.pop_back();
      for (int input : reader.inputs) {
        if (is_recomputed(reader, input) && !again_[input] &&
            missing.insert(ir_.values[input].node).second) {
          pending.push_back(&ir_.producer(input));
        }
      }
    }
    return missing;
  }

  Tensors recomputed_inputs(const Node& node) {
    Tensors inputs = rewriter_.begin(node);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (is_recomputed(node, node.inputs[i])) inputs[i] = again_[node.inputs[i]];
    }
    return inputs;
  }

  void add_copy(int n) {
    const Node& node = ir_.nodes[n];
    const Tensors inputs = recomputed_inputs(node);
    rewriter_.ir()->origin->role = Role::kBackward;
    const Tensors outputs = rewriter_.copy(node, inputs);
    for (size_t k = 0; k < outputs.size(); ++k) again_[node.outputs[k]] = outputs[k];
    result_.push_back(assignment_[n]);
  }

  const Ir& ir_;
  const Assignment& assignment_;
  std::vector<std::vector<int>> readers_;
  Rewriter rewriter_;
  Assignment result_;
  std::vector<bool> flagged_;
  Tensors again_;  // For each value, its copy.
};

}  // namespace

RewrittenWithShardings add_recomputation(const Ir& ir, const Assignment& assignment) {
  return Recomputer(ir, assignment).run();
}

}  // namespace shardwright::internal
