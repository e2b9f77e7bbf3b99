#include "parallel/optimize/rematerialize.h"

#include <algorithm>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kLargeElements = 1 << 20;
constexpr size_t kMostNodes = 3;
// With more to read than this, the backward pass would lose what the forward pass gains.
constexpr int kMostLargeInputs = 2;

class Finder {
 public:
  Finder(Ir& ir, const Assignment& assignment)
      : ir_(ir), assignment_(assignment), values_(ir.values.size()) {}

  void run() {
    for (int n = 0; n < std::ssize(ir_.nodes); ++n) survey(n);
    for (int value = 0; value < std::ssize(values_); ++value) {
      Chain chain;
      if (!values_[value].kept || !extend(chain, value)) continue;
      for (int n : chain.nodes) ir_.nodes[n].origin.recompute = true;
      values_[value].kept = false;
    }
  }

 private:
  struct Facts {
    int viewed = -1;       // The value that it is a view or a widening of.
    bool kept = false;     // The backward pass reads it.
    bool written = false;  // A library call or a transfer reads it, or a mark keeps a view of it.
  };

  struct Chain {
    std::vector<int> nodes;
    int large_inputs = 0;
  };

  bool is_large(int value) const { return element_count(ir_.type(value).shape) >= kLargeElements; }
  int root_of(int value) const { return values_[value].viewed < 0 ? value : values_[value].viewed; }

  bool is_moved(int n, size_t slot) const {
    const int input = ir_.nodes[n].inputs[slot];
    const int from = ir_.values[input].node;
    const Assigned& producer = assignment_[from];
    return ir_.nodes[from].origin.stage != ir_.nodes[n].origin.stage ||
           output_layout(*producer.rule, producer.sharding, input - ir_.nodes[from].outputs[0]) !=
               input_layout(*assignment_[n].rule, assignment_[n].sharding, slot);
  }

  void survey(int n) {
    const Node& node = ir_.nodes[n];
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      if (!is_large(node.inputs[slot])) continue;
      const int root = root_of(node.inputs[slot]);
      values_[root].written |= is_moved(n, slot);
      if (is_free(ir_, node)) {
        values_[node.outputs[0]].viewed = root;
        values_[root].written |= node.origin.no_recompute && node.origin.role == Role::kForward;
      } else {
        values_[root].written |= !is_generated(node);
        values_[root].kept |= node.origin.role == Role::kBackward;
      }
    }
  }

  bool extend(Chain& chain, int value) const {
    const Node& node = ir_.producer(value);
    const auto reduces = [](const Term& term) { return term.code == Code::kReduce; };
    if (values_[value].written || node.origin.role != Role::kForward || node.origin.recompute ||
        node.origin.no_recompute || !is_generated(node) || node.op->is(kSource) ||
        node.op->is(kRandom) ||
        std::any_of(node.body->terms.begin(), node.body->terms.end(), reduces) ||
        chain.nodes.size() == kMostNodes) {
      return false;
    }
    chain.nodes.push_back(ir_.values[value].node);
    return std::all_of(node.inputs.begin(), node.inputs.end(), [&](int input) {
      const int root = root_of(input);
      if (ir_.producer(root).origin.recompute) return false;
      if (!is_large(root)) return true;
      return values_[root].kept ? ++chain.large_inputs <= kMostLargeInputs : extend(chain, root);
    });
  }

  Ir& ir_;
  const Assignment& assignment_;
  std::vector<Facts> values_;
};

}  // namespace

void flag_rematerialized(Ir& ir, const Assignment& assignment) { Finder(ir, assignment).run(); }

}  // namespace shardwright::internal
