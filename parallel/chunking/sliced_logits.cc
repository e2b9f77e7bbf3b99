#include "parallel/chunking/sliced_logits.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/op/builders.h"
#include "parallel/chunking/policy.h"

namespace shardwright::internal {
namespace {

// A slice of one dimension.
struct AxisSlice {
  int64_t from_end = 0;  // Its axis, where the last is 1, since broadcasting aligns the last.
  int64_t size = 0;      // Of that dimension before the slice.
  int64_t start = 0;
  int64_t length = 0;
  int64_t step = 1;

  auto operator<=>(const AxisSlice&) const = default;
};

using RowSlice = std::vector<AxisSlice>;  // In the order in which they are taken.

// False unless the node has one result, and only slices dimensions other than the last.
bool append_slices(const Ir& ir, const Node& node, RowSlice& slices) {
  if (node.outputs.size() != 1) return false;
  if (node.op->is(Movement::kIdentity) || is_input(node)) return true;
  if (node.op->is(Movement::kComposed) && node.op->is(kFree) && node.op->decomposes()) {
    const Decomposed parts = decompose_alone(*node.op, ir.types(node.inputs), node.attrs);
    return std::ranges::all_of(
        parts.ir->nodes, [&](const Node& part) { return append_slices(*parts.ir, part, slices); });
  }
  if (!node.op->is(Movement::kSlice)) return false;
  const Shape& shape = ir.type(node.inputs[0]).shape;
  const auto axis = attr<int64_t>(node.attrs, "axis");
  const int64_t from_end = axis < 0 ? -axis : std::ssize(shape) - axis;
  const int64_t size = shape[shape.size() - from_end];
  const auto start = attr<int64_t>(node.attrs, "start");
  const auto length = attr<int64_t>(node.attrs, "length");
  if (length == size) return true;
  slices.push_back({from_end, size, start < 0 ? start + size : start, length,
                    attr<int64_t>(node.attrs, "step")});
  return from_end > 1 && length > 0;
}

class SliceMover {
 public:
  SliceMover(const Ir& ir, const HeadChunkLimits& limits) : ir_(ir), limits_(limits) {}

  std::optional<Rewritten> run(const std::vector<int>& results) {
    for (int n = 0; n < std::ssize(ir_.nodes); ++n) follow_heads(n);
    if (slices_.empty()) return std::nullopt;
    const std::vector<std::vector<int>> readers_of = readers(ir_);
    for (auto value = logits_.rbegin(); value != logits_.rend(); ++value) {
      if (std::ranges::count(results, *value) == 0) find_wanted(*value, readers_of[*value]);
    }
    if (wanted_.empty()) return std::nullopt;
    rewriter_.emplace(ir_);
    for (int n = 0; n < std::ssize(ir_.nodes); ++n) rewrite(n);
    Rewritten result = rewriter_->finish();
    for (const auto& [value, slices] : wanted_)
      result.map[value] = TensorAccess::value(made_.at({value, *slices.begin()}));
    return result;
  }

 private:
  bool is_head(const Node& node) const {
    if (weight_layout_of(node) == WeightLayout::kNone) return false;
    const Shape& x = ir_.type(node.inputs[0]).shape;
    const auto is_row_of_biases = [&](size_t k) {
      return k >= node.inputs.size() || ir_.type(node.inputs[k]).shape.size() <= 1;
    };
    return x.size() >= 2 && ir_.type(node.inputs[1]).shape.size() == 2 && is_row_of_biases(2) &&
           is_large_vocabulary(ir_.type(node.outputs[0]).shape.back(), x.back(), limits_);
  }

  // Whether a slice of its inputs' rows gives the same slice of its result's.
  bool keeps_rows(const Node& node) const {
    if (node.outputs.size() != 1 || node.op->is(kRandom) || node.op->is(kDropsOut)) return false;
    if (node.op->is(Batching::kElementwise)) return true;
    const auto ndim = std::ssize(ir_.type(node.outputs[0]).shape);
    if (node.inputs.size() != 1 || std::ssize(ir_.type(node.inputs[0]).shape) != ndim) return false;
    Shape axes;
    if (node.op->is(Batching::kAlongAxis) && node.attrs.contains("axis"))
      axes = {attr<int64_t>(node.attrs, "axis")};
    if (node.op->is(Batching::kAlongAxes) && node.attrs.contains("axes"))
      axes = attr<Shape>(node.attrs, "axes");
    return axes == Shape{-1} || axes == Shape{ndim - 1};
  }

  void follow_heads(int n) {
    const Node& node = ir_.nodes[n];
    if (is_head(node)) logits_.insert(node.outputs[0]);
    if (std::ranges::none_of(node.inputs, [&](int input) { return logits_.contains(input); }))
      return;
    RowSlice slice;
    if (node.inputs.size() == 1 && append_slices(ir_, node, slice) && !slice.empty()) {
      slices_[n] = slice;
      logits_.insert(node.outputs[0]);
    } else if (keeps_rows(node)) {
      logits_.insert(node.outputs[0]);
    }
  }

  // A value is computed in slices if all its readers want only those, and they are no more work.
  void find_wanted(int value, const std::vector<int>& readers) {
    std::set<RowSlice> wanted;
    for (const int n : readers) {
      const Node& reader = ir_.nodes[n];
      const auto after = wanted_.find(reader.outputs[0]);
      const Shape& shape = ir_.type(value).shape;
      const Shape& result = ir_.type(reader.outputs[0]).shape;
      if (slices_.contains(n)) {
        for (const RowSlice& more : after == wanted_.end() ? std::set{RowSlice()} : after->second)
          wanted.insert(joined_slices(slices_.at(n), more));
      } else if (after != wanted_.end() && !is_head(reader) && shape.size() == result.size() &&
                 std::equal(shape.begin(), shape.end() - 1, result.begin())) {
        wanted.insert(after->second.begin(), after->second.end());
      } else {
        return;
      }
    }
    double total = 0;
    for (const RowSlice& slice : wanted) {
      double share = 1;
      for (const AxisSlice& each : slice)
        share *= static_cast<double>(each.length) / static_cast<double>(each.size);
      total += share;
    }
    if (!wanted.empty() && total <= 1 + 1e-9) wanted_[value] = std::move(wanted);
  }

  static RowSlice joined_slices(RowSlice first, const RowSlice& then) {
    first.insert(first.end(), then.begin(), then.end());
    return first;
  }

  void rewrite(int n) {
    const Node& node = ir_.nodes[n];
    if (wanted_.contains(node.outputs[0])) return;
    if (!slices_.contains(n) || !wanted_.contains(node.inputs[0])) return rewriter_->keep(node);
    // An identity keeps the slice's name and marks.
    const Tensor rows = compute(node.inputs[0], slices_.at(n));
    Node identity = node;
    identity.op = &builtin_op("Identity");
    identity.attrs.clear();
    rewriter_->ir()->origin = node.origin;
    rewriter_->replace(node, rewriter_->reapply(std::move(identity), {rows}));
  }

  // One of the wanted slices of a value.
  Tensor compute(int value, const RowSlice& slice) {
    if (const auto found = made_.find({value, slice}); found != made_.end()) return found->second;
    const int n = ir_.values[value].node;
    const Node& node = ir_.nodes[n];
    if (slices_.contains(n))
      return made_[{value, slice}] = operand(node, 0, joined_slices(slices_.at(n), slice));
    Tensors inputs;
    for (size_t k = 0; k < node.inputs.size(); ++k)
      inputs.push_back(operand(node, k, k > 0 && is_head(node) ? RowSlice() : slice));
    rewriter_->ir()->origin = node.origin;
    return made_[{value, slice}] = rewriter_->reapply(node, inputs)[0];
  }

  Tensor operand(const Node& node, size_t k, const RowSlice& slice) {
    if (wanted_.contains(node.inputs[k])) return compute(node.inputs[k], slice);
    Node reader{.inputs = {node.inputs[k]}, .origin = node.origin};
    Tensor x = rewriter_->begin(reader)[0];
    for (const AxisSlice& each : slice) {
      // A dimension that is broadcast stays as it is.
      const int64_t axis = x.ndim() - each.from_end;
      if (axis >= 0 && x.shape()[axis] == each.size)
        x = strided(x, axis, each.start, each.length, each.step);
    }
    return x;
  }

  const Ir& ir_;
  const HeadChunkLimits& limits_;
  std::set<int> logits_;            // Heads' results, and what follows from those row by row.
  std::map<int, RowSlice> slices_;  // By the nodes that slice their rows.
  std::map<int, std::set<RowSlice>> wanted_;  // By the values that are computed only in slices.
  std::optional<Rewriter> rewriter_;
  std::map<std::pair<int, RowSlice>, Tensor> made_;
};

}  // namespace

std::optional<Rewritten> slice_before_heads(const Ir& ir, const std::vector<int>& results,
                                            const HeadChunkLimits& limits) {
  return SliceMover(ir, limits).run(results);
}

}  // namespace shardwright::internal
