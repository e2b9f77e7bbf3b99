#include "parallel/optimize/channels_last.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <optional>

#include "core/op/op.h"
#include "core/ops/convolution_sizes.h"
#include "kernels/fuse/memory_order.h"
#include "kernels/fuse/views.h"

namespace shardwright::internal {
namespace {

using MemoryOrder = std::vector<int>;

MemoryOrder row_major_order(size_t dims) {
  MemoryOrder order(dims);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

bool calls_convolution(const SpmdNode& node) {
  return node.node.op->is(kConvolves) && !node.node.origin.pure;
}

// One input or output of a body. Each dimension has the bits of the indices in its subscript.
struct IndexedOperand {
  int value = 0;
  std::vector<uint64_t> indices;
};

std::vector<IndexedOperand> indexed_operands(const Node& node) {
  const std::vector<uint64_t> varies = free_indices(*node.body);
  std::vector<IndexedOperand> operands;
  const auto add = [&](int value, const TermList& subscripts) {
    IndexedOperand& operand = operands.emplace_back(IndexedOperand{value, {}});
    for (const int subscript : subscripts) operand.indices.push_back(varies[subscript]);
  };
  for (size_t k = 0; k < node.outputs.size(); ++k) add(node.outputs[k], node.body->stores[k].at);
  for (const Term& term : node.body->terms) {
    if (term.code == Code::kLoad) add(node.inputs[term.integer], term.args);
  }
  return operands;
}

// For each value, the first that is computed in the same way from the same values. A recomputed
// value must lie as its original does, since the order in memory decides how a sum rounds.
std::vector<int> originals_of(const SpmdGraph& spmd) {
  std::vector<int> originals(spmd.values.size());
  std::iota(originals.begin(), originals.end(), 0);
  std::map<std::pair<const Op*, std::vector<int>>, std::vector<const SpmdNode*>> earlier;
  for (const SpmdNode& spmd_node : spmd.nodes) {
    const Node& node = spmd_node.node;
    if (node.outputs.empty() || !node.op->overwritten.empty()) continue;
    std::vector<int> inputs = node.inputs;
    for (int& input : inputs) input = originals[input];
    if (inputs.empty()) continue;
    std::vector<const SpmdNode*>& candidates = earlier[{node.op, std::move(inputs)}];
    const auto same = std::ranges::find_if(candidates, [&](const SpmdNode* other) {
      const SpmdValue& a = spmd.values[node.outputs[0]];
      const SpmdValue& b = spmd.values[other->node.outputs[0]];
      // A transfer's attribute is only its number.
      return a.stage == b.stage && a.layout == b.layout &&
             node.origin.name == other->node.origin.name &&
             node.outputs.size() == other->node.outputs.size() &&
             (spmd_node.transfer >= 0 || node.attrs == other->node.attrs);
    });
    if (same == candidates.end()) {
      candidates.push_back(&spmd_node);
      continue;
    }
    for (size_t k = 0; k < node.outputs.size(); ++k)
      originals[node.outputs[k]] = (*same)->node.outputs[k];
  }
  return originals;
}

// What it knows of a value, it records for that value's original.
class OrderSpreader {
 public:
  explicit OrderSpreader(SpmdGraph& spmd)
      : spmd_(spmd),
        originals_(originals_of(spmd)),
        decided_(spmd.values.size()),
        touching_(spmd.values.size()) {
    for (int n = 0; n < std::ssize(spmd.nodes); ++n) {
      for (const int value : spmd.nodes[n].node.inputs) touching_[originals_[value]].push_back(n);
      for (const int value : spmd.nodes[n].node.outputs) touching_[originals_[value]].push_back(n);
    }
  }

  void run() {
    fix_row_major_values();
    for (const SpmdNode& node : spmd_.nodes) {
      if (calls_convolution(node)) start_from(node.node);
    }
    for (; !waiting_.empty(); waiting_.pop_front()) {
      const int value = waiting_.front();
      for (const int n : touching_[value]) spread(value, spmd_.nodes[n]);
    }
    for (size_t id = 0; id < originals_.size(); ++id)
      spmd_.values[id].order = spmd_.values[originals_[id]].order;
  }

 private:
  Shape shape_of_value(int value) const { return global_shape(spmd_.values[value].layout); }

  // Whether each element of a shard arrives at the place that it left, as in an all-reduce. The
  // transfer then need not know the order.
  bool keeps_places(const SpmdNode& node) const {
    if (node.transfer < 0 || node.node.inputs.size() != 1 || node.node.outputs.size() != 1)
      return false;
    const Transfer& transfer = spmd_.transfers[node.transfer];
    return transfer.from.dims == transfer.to.dims &&
           (transfer.kind == TransferKind::kAllReduce || transfer.kind == TransferKind::kSend);
  }

  bool crosses_stages(const SpmdNode& node) const {
    return node.transfer >= 0 &&
           spmd_.transfers[node.transfer].from_stage != spmd_.transfers[node.transfer].to_stage;
  }

  bool writes_any_order(const SpmdNode& node) const {
    const Op& op = *node.node.op;
    if (node.transfer >= 0) return keeps_places(node);
    return op.overwritten.empty() && !op.is(kSource) &&
           (node.node.body || op.is(Movement::kReshape) || calls_convolution(node));
  }

  void fix_row_major_values() {
    for (const SpmdPort& port : spmd_.ports) decided_[originals_[port.value]] = true;
    for (size_t id = 0; id < spmd_.values.size(); ++id) {
      const SpmdValue& value = spmd_.values[id];
      if (value.storage >= 0) decided_[originals_[value.storage]] = true;
      if (value.storage >= 0 || value.node < 0 || !writes_any_order(spmd_.nodes[value.node]))
        decided_[originals_[id]] = true;
    }
    // Nothing can be copied on the way between stages, so both ends must have one order.
    for (bool changed = true; changed;) {
      changed = false;
      for (const SpmdNode& node : spmd_.nodes) {
        if (!crosses_stages(node)) continue;
        const int from = originals_[node.node.inputs[0]];
        const int to = originals_[node.node.outputs[0]];
        if (decided_[from] == decided_[to]) continue;
        changed = decided_[from] = decided_[to] = true;
      }
    }
  }

  void start_from(const Node& node) {
    const std::array values = {node.inputs[0], node.inputs[1], node.outputs[0]};
    const Convolution sizes(node.attrs, shape_of_value(values[0]), shape_of_value(values[1]),
                            shape_of_value(values[2]));
    for (size_t k = 0; k < values.size(); ++k) {
      if (sizes.order[k] != Convolution::kW)
        decide(values[k], channels_last_order(sizes.shapes[Convolution::kX].size()));
    }
  }

  // The first order that reaches a value stays.
  void decide(int value, const MemoryOrder& order) {
    value = originals_[value];
    if (decided_[value]) return;
    decided_[value] = true;
    if (!fuse::lies_in_order(dense_view(0, {DType::kFloat32, shape_of_value(value)}), order)) {
      spmd_.values[value].order = order;
      waiting_.push_back(value);
    }
    for (const int n : touching_[value]) {
      if (!crosses_stages(spmd_.nodes[n])) continue;
      decide(spmd_.nodes[n].node.inputs[0], order);
      decide(spmd_.nodes[n].node.outputs[0], order);
    }
  }

  void spread(int from, const SpmdNode& spmd_node) {
    const Node& node = spmd_node.node;
    const MemoryOrder& order = spmd_.values[from].order;
    if (keeps_places(spmd_node)) {
      decide(node.inputs[0], order);
      decide(node.outputs[0], order);
    } else if (node.op->is(Movement::kReshape)) {
      const int to = from == originals_[node.inputs[0]] ? node.outputs[0] : node.inputs[0];
      const View view = fuse::view_in_order(0, {DType::kFloat32, shape_of_value(from)}, order);
      if (element_count(view.shape) == 0) return;
      if (const std::optional<View> other = fuse::reshaped(view, shape_of_value(to)))
        decide(to, fuse::by_stride(*other, row_major_order(other->shape.size())));
    } else if (node.body && !node.op->is(kBilinear)) {
      std::vector<IndexedOperand> operands = indexed_operands(node);
      for (IndexedOperand& operand : operands) operand.value = originals_[operand.value];
      const auto known = std::ranges::find(operands, from, &IndexedOperand::value);
      if (known == operands.end()) return;
      for (const IndexedOperand& other : operands) {
        if (decided_[other.value]) continue;
        if (const std::optional<MemoryOrder> alike = order_like(*known, other))
          decide(other.value, *alike);
      }
    }
  }

  // The order in which `other` is walked along with `known`, if that shows the place of each of its
  // dimensions. Two dimensions go together if they share an index. Failing that, they do if they
  // have the same place in shapes of one length, as the dimension of a look-up has.
  std::optional<MemoryOrder> order_like(const IndexedOperand& known,
                                        const IndexedOperand& other) const {
    const MemoryOrder& order = spmd_.values[known.value].order;
    const Shape known_shape = shape_of_value(known.value);
    const Shape shape = shape_of_value(other.value);
    if (known.indices.size() != order.size() || other.indices.size() != shape.size())
      return std::nullopt;
    std::vector<int64_t> depths(shape.size());
    for (int dim = 0; dim < std::ssize(shape); ++dim) {
      if (shape[dim] == 1) continue;
      auto match = std::ranges::find_if(order, [&](int each) {
        return known_shape[each] > 1 && (known.indices[each] & other.indices[dim]) != 0;
      });
      if (match == order.end() && shape.size() == order.size() && known_shape[dim] > 1)
        match = std::ranges::find(order, dim);
      if (match == order.end()) return std::nullopt;
      depths[dim] = match - order.begin();
    }
    MemoryOrder alike = row_major_order(shape.size());
    std::ranges::stable_sort(alike, {}, [&](int dim) { return depths[dim]; });
    return alike;
  }

  SpmdGraph& spmd_;
  std::vector<int> originals_;
  std::vector<bool> decided_;
  std::vector<std::vector<int>> touching_;  // For each value, its producer and its readers.
  std::deque<int> waiting_;                 // Values whose order has yet to be passed on.
};

}  // namespace

SpmdGraph assign_channels_last(SpmdGraph spmd) {
  if (std::ranges::any_of(spmd.nodes, calls_convolution)) OrderSpreader(spmd).run();
  return spmd;
}

}  // namespace shardwright::internal
