#include "core/passes/batch/loop_ends.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "core/base/promotion.h"
#include "core/op/attributes.h"
#include "core/op/op.h"

namespace shardwright::internal {

LoopEnds::LoopEnds(const Ir& ir, const std::vector<bool>& pooled)
    : ir_(ir), readers_(readers(ir)), recipes_(ir.values.size()) {
  // Values outside the loop all have recipe 0, and only their types and places tell them apart.
  std::map<std::tuple<const Op*, int, std::vector<int>, DType, Shape>, int> known;
  for (const Node& node : ir.nodes) {
    std::vector<int> operands;
    for (const int input : node.inputs) operands.push_back(recipes_[input]);
    for (const int output : node.outputs) {
      if (!pooled[output]) continue;
      const TensorType& type = ir.type(output);
      const auto key =
          std::tuple(node.op, output - node.outputs[0], operands, type.dtype, type.shape);
      recipes_[output] = known.try_emplace(key, known.size() + 1).first->second;
    }
  }
}

bool LoopEnds::is_along(const Node& node, Movement movement, int64_t axis) const {
  return node.op->is(movement) &&
         axis_of(node.attrs, ir_.type(node.outputs[0]).shape.size()) == axis;
}

std::vector<int> LoopEnds::joined_by(const Node& node) const {
  if (!node.op->is(Movement::kConcat)) return {};
  const TensorType& whole = ir_.type(node.outputs[0]);
  const int64_t axis = axis_of(node.attrs, whole.shape.size());
  const auto is_slice = [&](const Node& one) {
    return is_along(one, Movement::kSlice, axis) && attr<int64_t>(one.attrs, "step") == 1;
  };
  const std::vector<int>& readers = readers_[node.outputs[0]];
  const auto is_joined_again = [&](int n) {
    const std::vector<int>& next = readers_[ir_.nodes[n].outputs[0]];
    return is_slice(ir_.nodes[n]) && next.size() == 1 &&
           is_along(ir_.nodes[next[0]], Movement::kConcat, axis);
  };
  const bool is_appended_to = node.inputs.size() <= 2 && readers.size() == 1 &&
                              is_along(ir_.nodes[readers[0]], Movement::kConcat, axis);
  if (is_appended_to) return {};
  if (std::ranges::any_of(readers, is_joined_again)) return {};

  struct Part {
    int value;
    int64_t begin;
    int64_t end;
  };
  std::vector<int> pieces;
  std::vector<Part> waiting = {{node.outputs[0], 0, whole.shape[axis]}};
  while (!waiting.empty()) {
    const auto [value, begin, end] = waiting.back();
    waiting.pop_back();
    const Node& from = ir_.producer(value);
    const Node& source = from.inputs.empty() ? from : ir_.producer(from.inputs[0]);
    int64_t size = ir_.type(value).shape[axis];
    if (ir_.type(value).dtype != whole.dtype) return {};
    if (is_along(from, Movement::kConcat, axis)) {
      for (auto input = from.inputs.rbegin(); input != from.inputs.rend(); ++input) {
        const int64_t start = size - ir_.type(*input).shape[axis];
        const Part part = {*input, std::max(begin, start) - start, std::min(end, size) - start};
        if (part.begin < part.end) waiting.push_back(part);
        size = start;
      }
    } else if (is_slice(from) && attr<int64_t>(from.attrs, "start") >= 0 &&
               is_along(source, Movement::kConcat, axis) && recipes_[from.inputs[0]] != 0) {
      const auto start = attr<int64_t>(from.attrs, "start");
      waiting.push_back({from.inputs[0], begin + start, end + start});
    } else if (end - begin == size && (pieces.empty() || ir_.type(pieces[0]) == ir_.type(value))) {
      pieces.push_back(value);
    } else {
      return {};
    }
  }
  return pieces.size() > 1 ? pieces : std::vector<int>();
}

// Sums of other types would wrap or round in other places if their terms were regrouped.
bool LoopEnds::is_addition(const Node& node) const {
  const bool adds = node.op->is(Arithmetic::kAdd) || node.op->is(Arithmetic::kSubtractFrom) ||
                    (node.op->is(Arithmetic::kSubtract) && node.inputs.size() == 2);
  const DType dtype = ir_.type(node.outputs[0]).dtype;
  return adds && (dtype == DType::kFloat32 || dtype == DType::kFloat64) &&
         std::ranges::all_of(node.inputs,
                             [&](int input) { return ir_.type(input).dtype == dtype; });
}

bool LoopEnds::is_inside_a_sum(int value) const {
  if (recipes_[value] == 0 || readers_[value].size() != 1) return false;
  const Node& reader = ir_.nodes[readers_[value][0]];
  return is_addition(ir_.producer(value)) && is_addition(reader) &&
         ir_.type(reader.outputs[0]) == ir_.type(value);
}

Sum LoopEnds::summed_by(const Node& node) const {
  Sum sum;
  const int total = node.outputs[0];
  if (recipes_[total] == 0 || !is_addition(node) || is_inside_a_sum(total)) return sum;
  std::map<std::tuple<int, bool, Shape>, size_t> places;
  std::vector<std::pair<int, bool>> waiting = {{total, false}};
  while (!waiting.empty()) {
    const auto [value, is_negative] = waiting.back();
    waiting.pop_back();
    if (value != total && !is_inside_a_sum(value)) {
      const auto key = std::tuple(recipes_[value], is_negative, ir_.type(value).shape);
      const auto [place, is_new] = places.try_emplace(key, sum.groups.size());
      if (is_new) sum.groups.push_back({is_negative, {}});
      sum.groups[place->second].terms.push_back(value);
      continue;
    }
    const Node& step = ir_.producer(value);
    if (step.inputs.size() == 2) {
      waiting.emplace_back(step.inputs[1], is_negative != (step.op->is(Arithmetic::kSubtract)));
    } else {
      sum.constant += (is_negative ? -1 : 1) * real_of(number_in(step.attrs, "other"));
    }
    waiting.emplace_back(step.inputs[0], is_negative != (step.op->is(Arithmetic::kSubtractFrom)));
  }
  return sum;
}

}  // namespace shardwright::internal
