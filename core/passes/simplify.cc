#include "core/passes/simplify.h"

#include <algorithm>
#include <numeric>

#include "core/graph/marks.h"

namespace shardwright::internal {
namespace {

bool is_sharded(const Node& node) { return node.marks && !node.marks->in_strategy.empty(); }

// Marks the producers of `roots`, of what `is_kept` picks, and of all that those read.
template <typename IsKept, typename InputsOf>
std::vector<bool> find_live(const Ir& ir, const std::vector<int>& roots, const IsKept& is_kept,
                            const InputsOf& inputs_of) {
  std::vector<bool> live(ir.nodes.size());
  const auto need = [&](int value) { live[ir.values[value].node] = true; };
  for (int root : roots) need(root);
  for (size_t n = ir.nodes.size(); n-- > 0;) {
    if (is_kept(ir.nodes[n])) live[n] = true;
    if (!live[n]) continue;
    for (int input : inputs_of(n)) need(input);
    if (ir.nodes[n].like >= 0) need(ir.nodes[n].like);
  }
  return live;
}

class Simplifier {
 public:
  Simplifier(const Ir& ir, bool training)
      : ir_(ir),
        training_(training),
        now_(ir.values.size()),
        reads_(ir.nodes.size()),
        stand_ins_(ir.nodes.size(), -1),
        folded_(ir.nodes.size()),
        rewriter_(ir) {
    std::iota(now_.begin(), now_.end(), 0);
  }

  Simplified run(std::vector<int> outputs) {
    for (int n = 0; n < std::ssize(ir_.nodes); ++n) follow(n);
    for (int& output : outputs) output = now_[output];
    const std::vector<bool> live = find_live(
        ir_, outputs,
        [&](const Node& node) {
          return training_ && (is_variable(node) || !node.op->assigned.empty());
        },
        [&](size_t n) -> const std::vector<int>& { return reads_[n]; });
    for (int n = 0; n < std::ssize(ir_.nodes); ++n) {
      if (live[n]) add(n);
    }

    Simplified result{rewriter_.finish(), std::move(outputs), {}, std::move(folded_)};
    std::vector<int>& map = result.graph.map;
    for (int& output : result.outputs) output = map[output];
    for (size_t n = 0; n < ir_.nodes.size(); ++n) {
      const Node& node = ir_.nodes[n];
      const int value = node.outputs[0];
      if (result.folded[n]) map[value] = map[now_[value]];
      if (training_ && is_variable(node) && now_[value] != value) {
        result.writes.push_back({node.origin.name, map[now_[value]]});
      }
    }
    return result;
  }

 private:
  // The value that can stand for a node's result, or -1.
  int stand_in_for(int n) const {
    const Node& node = ir_.nodes[n];
    if (node.stand_in && *node.stand_in >= 0) {
      check_stand_in(ir_, n, *node.stand_in);
      return *node.stand_in;
    }
    if (const int slot = node.op->evaluation_slot; !training_ && slot >= 0)
      return slot < std::ssize(node.inputs) ? node.inputs[slot] : -1;
    // The op's own answer changes no value, so a node that is there to be sharded can stay.
    const int slot = node.stand_in || is_sharded(node) ? -1 : eliminated_input(ir_, node);
    return slot < 0 ? -1 : node.inputs[slot];
  }

  // Settles what a node reads, and what the nodes after it will.
  void follow(int n) {
    const Node& node = ir_.nodes[n];
    stand_ins_[n] = stand_in_for(n);
    if (stand_ins_[n] >= 0) {
      reads_[n] = {now_[stand_ins_[n]]};
      folded_[n] = !is_sharded(node) && (!node.marks || node.marks->stage < 0);
      if (folded_[n]) now_[node.outputs[0]] = reads_[n][0];
      return;
    }
    reads_[n] = node.inputs;
    for (int& input : reads_[n]) input = now_[input];
    for (const auto& [variable, value] : assignments_of(node)) now_[variable] = value;
  }

  void add(int n) {
    const Node& node = ir_.nodes[n];
    const Tensors inputs = rewriter_.begin({.inputs = reads_[n], .origin = node.origin});
    if (stand_ins_[n] >= 0) {
      rewriter_.replace(node, rewriter_.reapply(marked_identity(node, stand_ins_[n]), inputs));
    } else if (!training_ && node.op->defaults.contains("training")) {
      Node evaluating = node;
      evaluating.attrs["training"] = false;
      rewriter_.replace(node, rewriter_.reapply(std::move(evaluating), inputs));
    } else {
      rewriter_.replace(node, rewriter_.copy(node, inputs));
    }
  }

  // The Identity that carries a folded node's marks. If an input stands in, it has that input's
  // sharding, and otherwise the node's output sharding.
  static Node marked_identity(const Node& node, int stand_in) {
    auto marks = std::make_shared<Marks>(*node.marks);
    Strategy& strategy = marks->in_strategy;
    const auto input = std::find(node.inputs.begin(), node.inputs.end(), stand_in);
    if (input == node.inputs.end()) {
      strategy = marks->out_strategy;
    } else if (strategy.size() == node.inputs.size()) {
      strategy = Strategy{strategy[input - node.inputs.begin()]};
    }
    return {.op = &builtin_op("Identity"), .marks = std::move(marks)};
  }

  const Ir& ir_;
  bool training_;
  std::vector<int> now_;  // For each value, the one that a node built at this point gets instead.
  std::vector<std::vector<int>> reads_;
  std::vector<int> stand_ins_;
  std::vector<bool> folded_;
  Rewriter rewriter_;
};

}  // namespace

Simplified simplify(const Ir& ir, const std::vector<int>& outputs, bool training) {
  return Simplifier(ir, training).run(outputs);
}

Rewritten drop_unused(Ir ir, const std::vector<int>& roots, bool training) {
  const std::vector<bool> live = find_live(
      ir, roots,
      [&](const Node& node) {
        return training && (is_variable(node) || !node.op->overwritten.empty());
      },
      [&](size_t n) -> const std::vector<int>& { return ir.nodes[n].inputs; });
  Rewriter rewriter(ir);
  for (size_t n = 0; n < ir.nodes.size(); ++n) {
    if (live[n]) rewriter.take(std::move(ir.nodes[n]), ir.values);
  }
  return rewriter.finish();
}

}  // namespace shardwright::internal
