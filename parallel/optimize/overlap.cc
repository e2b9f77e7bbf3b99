#include "parallel/optimize/overlap.h"

#include <algorithm>

namespace shardwright::internal {
namespace {

// A matmul that is put off keeps its operands in memory meanwhile. Three are enough for those of Q,
// K and V.
constexpr size_t kMostMatmulsPutOff = 3;

bool is_library_call(const SpmdNode& node) {
  return node.transfer < 0 && !node.free && !is_generated(node.node);
}

// For each node of the backward pass, whether a library call or another stage waits for it.
std::vector<bool> find_awaited(const SpmdGraph& spmd) {
  std::vector<bool> awaited(spmd.nodes.size());
  for (size_t n = spmd.nodes.size(); n-- > 0;) {
    const SpmdNode& node = spmd.nodes[n];
    if (node.schedule_slot.phase != Phase::kBackward) continue;
    const bool is_link = node.transfer >= 0 && spmd.transfers[node.transfer].from_stage !=
                                                   spmd.transfers[node.transfer].to_stage;
    if (!awaited[n] && !is_link && !is_library_call(node)) continue;
    for (int input : node.node.inputs) {
      if (spmd.values[input].node >= 0) awaited[spmd.values[input].node] = true;
    }
  }
  return awaited;
}

class Overlapper {
 public:
  explicit Overlapper(const SpmdGraph& spmd)
      : spmd_(spmd), awaited_(find_awaited(spmd)), late_(spmd.nodes.size()) {
    for (size_t n = 0; n < late_.size(); ++n) {
      const SpmdNode& node = spmd.nodes[n];
      late_[n] = is_put_off(n) || std::ranges::any_of(node.node.inputs, [&](int input) {
                   return spmd.values[input].node >= 0 && late_[spmd.values[input].node];
                 });
    }
  }

  void reorder(std::vector<int>& nodes) const {
    std::vector<int> ordered;
    std::vector<size_t> matmuls;  // Their places in `ordered`, since the last collective.
    for (int n : nodes) {
      if (is_put_off(n)) matmuls.push_back(ordered.size());
      ordered.push_back(n);
      if (!holds_up(n) || matmuls.empty()) continue;
      const size_t first = matmuls[matmuls.size() - std::min(matmuls.size(), kMostMatmulsPutOff)];
      std::stable_partition(ordered.begin() + static_cast<int64_t>(first), ordered.end(),
                            [&](int each) { return !late_[each]; });
      matmuls.clear();
    }
    nodes = std::move(ordered);
  }

 private:
  bool is_put_off(size_t n) const {
    return spmd_.nodes[n].schedule_slot.phase == Phase::kBackward &&
           is_library_call(spmd_.nodes[n]) && !awaited_[n];
  }

  bool holds_up(int n) const {
    const int transfer = spmd_.nodes[n].transfer;
    return transfer >= 0 && awaited_[n] && !spmd_.paced.contains(transfer) &&
           spmd_.transfers[transfer].kind != TransferKind::kSlice;
  }

  const SpmdGraph& spmd_;
  std::vector<bool> awaited_;
  std::vector<bool> late_;  // A matmul that is put off, or what follows from one.
};

}  // namespace

TaskedGraph overlap_weight_gradients(TaskedGraph graph) {
  const Overlapper overlapper(graph.spmd);
  for (auto& stage : graph.tasks.stages) {
    for (auto& [schedule_slot, nodes] : stage) {
      if (schedule_slot.phase == Phase::kBackward) overlapper.reorder(nodes);
    }
  }
  return graph;
}

}  // namespace shardwright::internal
