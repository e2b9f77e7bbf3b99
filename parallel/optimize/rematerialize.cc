#include "parallel/optimize/rematerialize.h"

#include <algorithm>

#include "core/op/op.h"
#include "core/ops/convolution_sizes.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kLargeElements = 1 << 20;
constexpr int kMostChainNodes = 3;
// With more to read than this, the backward pass would lose what the forward pass gains.
constexpr int kMostLargeInputs = 2;
// Enough for a norm, an activation and padding.
constexpr int kMostNodesBeforeDepthwise = 8;

bool is_large_value(const Ir& ir, int value) {
  return element_count(ir.type(value).shape) >= kLargeElements;
}

class ChainFinder {
 public:
  ChainFinder(const Ir& ir, std::vector<ActivationUse> uses) : ir_(ir), uses_(std::move(uses)) {
    for (const Node& node : ir.nodes) recomputed_.push_back(node.origin.recompute);
  }

  std::vector<bool> run() {
    for (int value = 0; value < std::ssize(uses_); ++value) {
      Chain chain{.before_depthwise = uses_[value].feeds_depthwise};
      if (!uses_[value].saved || !is_large_value(ir_, value) || !extend(chain, value)) continue;
      for (const int n : chain.nodes) recomputed_[n] = true;
      uses_[value].saved = false;
    }
    return std::move(recomputed_);
  }

 private:
  // The nodes that lead to a value from saved or small ones.
  struct Chain {
    // It may then be longer, and may begin with nodes that already run again.
    bool before_depthwise = false;
    std::vector<int> nodes = {};
    int pointwise_nodes = 0;
    int large_inputs = 0;
  };

  // Whether node `n` already runs again, so that the chain may not lead through it.
  bool is_taken(const Chain& chain, int n) const {
    return chain.before_depthwise ? ir_.nodes[n].origin.recompute : recomputed_[n];
  }

  // Adds the nodes that compute `value`. False if they cannot or should not run again.
  bool extend(Chain& chain, int value) const {
    const ActivationUse& use = uses_[value];
    const int n = ir_.values[value].node;
    chain.pointwise_nodes += use.pointwise_nodes;
    const int most_nodes = chain.before_depthwise ? kMostNodesBeforeDepthwise : kMostChainNodes;
    const int most_inputs = chain.before_depthwise ? 1 : kMostLargeInputs;
    if (use.materialized || use.pointwise_nodes == 0 || is_taken(chain, n) ||
        chain.pointwise_nodes > most_nodes)
      return false;
    chain.nodes.push_back(n);
    return std::ranges::all_of(ir_.nodes[n].inputs, [&](int input) {
      const int root = uses_[input].root;
      if (is_taken(chain, ir_.values[root].node)) return false;
      if (!is_large_value(ir_, root)) return true;
      return uses_[root].saved ? ++chain.large_inputs <= most_inputs : extend(chain, root);
    });
  }

  const Ir& ir_;
  std::vector<ActivationUse> uses_;
  std::vector<bool> recomputed_;
};

bool is_depthwise(const Ir& ir, const Node& node) {
  if (!node.op->is(kConvolves)) return false;
  const Convolution sizes(node.attrs, ir.type(node.inputs[0]).shape, ir.type(node.inputs[1]).shape,
                          ir.type(node.outputs[0]).shape);
  return sizes.channels() == 1 && sizes.groups() > 1;
}

// Whether node `n` reads that input from another stage, or in another layout than it was made in.
bool needs_transfer(const Ir& ir, const Assignment& assignment, int n, size_t slot) {
  const int input = ir.nodes[n].inputs[slot];
  const int from = ir.values[input].node;
  const Assigned& producer = assignment[from];
  return ir.nodes[from].origin.stage != ir.nodes[n].origin.stage ||
         output_layout(*producer.rule, producer.sharding, input - ir.nodes[from].outputs[0]) !=
             input_layout(*assignment[n].rule, assignment[n].sharding, slot);
}

// The rule asks only about large values, so the others are left blank.
std::vector<ActivationUse> activation_uses(const Ir& ir, const Assignment& assignment) {
  std::vector<ActivationUse> uses(ir.values.size());
  for (int n = 0; n < std::ssize(ir.nodes); ++n) {
    const Node& node = ir.nodes[n];
    for (const int output : node.outputs) {
      uses[output].root = output;
      uses[output].pointwise_nodes = is_large_value(ir, output) && can_rematerialize(node) ? 1 : 0;
    }
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      if (!is_large_value(ir, node.inputs[slot])) continue;
      const int root = uses[node.inputs[slot]].root;
      ActivationUse& use = uses[root];
      use.materialized |= needs_transfer(ir, assignment, n, slot);
      if (is_free(ir, node)) {
        uses[node.outputs[0]].root = root;
        // A view that a mark saves holds on to the value.
        use.materialized |= node.origin.no_recompute && node.origin.role == Role::kForward;
      } else {
        const bool depthwise = is_depthwise(ir, node);
        use.feeds_depthwise |= depthwise;
        use.materialized |= !is_generated(node) && !depthwise;
        use.saved |= node.origin.role == Role::kBackward;
      }
    }
  }
  return uses;
}

}  // namespace

bool can_rematerialize(const Node& node) {
  const auto reduces = [](const Term& term) { return term.code == Code::kReduce; };
  return node.origin.role == Role::kForward && !node.origin.no_recompute && is_generated(node) &&
         !node.op->is(kSource) && !node.op->is(kRandom) &&
         std::none_of(node.body->terms.begin(), node.body->terms.end(), reduces);
}

std::vector<bool> choose_rematerialized(const Ir& ir, std::vector<ActivationUse> uses) {
  return ChainFinder(ir, std::move(uses)).run();
}

Ir flag_rematerialized(Ir ir, const Assignment& assignment) {
  const std::vector<bool> recomputed = choose_rematerialized(ir, activation_uses(ir, assignment));
  for (size_t n = 0; n < ir.nodes.size(); ++n) ir.nodes[n].origin.recompute = recomputed[n];
  return ir;
}

}  // namespace shardwright::internal
