#include "parallel/optimize/overlap.h"

#include <algorithm>

namespace shardwright::internal {
namespace {

// Each keeps its operands in memory meanwhile. Three are those of Q, K and V.
constexpr size_t kMostProductsPutOff = 3;

bool is_library_call(const SpreadNode& node) {
  return node.transfer < 0 && !node.free && !is_generated(node.node);
}

// For each node of the backward pass, whether a library call or another stage waits for it.
std::vector<bool> find_awaited(const Spread& spread) {
  std::vector<bool> awaited(spread.nodes.size());
  for (size_t n = spread.nodes.size(); n-- > 0;) {
    const SpreadNode& node = spread.nodes[n];
    if (node.moment.phase != Phase::kBackward) continue;
    const bool is_link = node.transfer >= 0 && spread.transfers[node.transfer].from_stage !=
                                                   spread.transfers[node.transfer].to_stage;
    if (!awaited[n] && !is_link && !is_library_call(node)) continue;
    for (int input : node.node.inputs) {
      if (spread.values[input].node >= 0) awaited[spread.values[input].node] = true;
    }
  }
  return awaited;
}

class Overlapper {
 public:
  explicit Overlapper(const Spread& spread)
      : spread_(spread), awaited_(find_awaited(spread)), late_(spread.nodes.size()) {
    for (size_t n = 0; n < late_.size(); ++n) {
      const SpreadNode& node = spread.nodes[n];
      late_[n] = is_put_off(n) || std::ranges::any_of(node.node.inputs, [&](int input) {
                   return spread.values[input].node >= 0 && late_[spread.values[input].node];
                 });
    }
  }

  void reorder(std::vector<int>& nodes) const {
    std::vector<int> ordered;
    std::vector<size_t> products;  // Their places in `ordered`, since the last collective.
    for (int n : nodes) {
      if (is_put_off(n)) products.push_back(ordered.size());
      ordered.push_back(n);
      if (!holds_up(n) || products.empty()) continue;
      const size_t first =
          products[products.size() - std::min(products.size(), kMostProductsPutOff)];
      std::stable_partition(ordered.begin() + static_cast<int64_t>(first), ordered.end(),
                            [&](int each) { return !late_[each]; });
      products.clear();
    }
    nodes = std::move(ordered);
  }

 private:
  bool is_put_off(size_t n) const {
    return spread_.nodes[n].moment.phase == Phase::kBackward && is_library_call(spread_.nodes[n]) &&
           !awaited_[n];
  }

  bool holds_up(int n) const {
    const int transfer = spread_.nodes[n].transfer;
    return transfer >= 0 && awaited_[n] && !spread_.paced.contains(transfer) &&
           spread_.transfers[transfer].kind != TransferKind::kSlice;
  }

  const Spread& spread_;
  std::vector<bool> awaited_;
  std::vector<bool> late_;  // Such a product, or what follows from one.
};

}  // namespace

void overlap_weight_gradients(const Spread& spread, TaskGraph& tasks) {
  const Overlapper overlapper(spread);
  for (auto& stage : tasks.stages) {
    for (auto& [moment, nodes] : stage) {
      if (moment.phase == Phase::kBackward) overlapper.reorder(nodes);
    }
  }
}

}  // namespace shardwright::internal
