#include "core/passes/batch/sample_loops.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/graph/marks.h"
#include "core/op/attributes.h"
#include "core/op/builders.h"
#include "core/ops/structure.h"
#include "core/passes/batch/batch_tracing.h"
#include "core/passes/batch/loop_ends.h"
#include "core/passes/batch/sample_views.h"
#include "core/passes/batch/value_numbering.h"
#include "core/passes/batch/vmap.h"

namespace shardwright::internal {
namespace {

// The longest chain of ops in a loop's body that is followed. It bounds the recursion.
constexpr int kDeepestBody = 2000;

std::pair<int, std::optional<bool>> placement_of(const Node& node) {
  if (!node.marks) return {-1, std::nullopt};
  return {node.marks->stage, node.marks->recompute};
}

// Moves the first dimension of `x` to the place `axis`, or with `to_front`, back.
Tensor moved(const Tensor& x, int64_t axis, bool to_front) {
  if (axis == 0) return x;
  Axes order(x.ndim());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin(), order.begin() + (to_front ? axis : 1), order.begin() + axis + 1);
  return x.transpose(order);
}

class Reroller {
 public:
  Reroller(const Ir& ir, const BatchTrace& trace)
      : ir_(ir), trace_(trace), ends_(ir, trace.pooled), firsts_(first_equals(ir)), rewriter_(ir) {}

  Rewritten run() {
    for (const Node& node : ir_.nodes) {
      Tensor result;
      if (trace_.pooled[node.outputs[0]] && !has_strategy(node))
        result = node.op->is(Movement::kConcat) ? reroll_join(node) : reroll_sum(node);
      const Tensors outputs =
          result ? Tensors{result} : rewriter_.copy(node, rewriter_.begin(node));
      rewriter_.replace(node, outputs);
      made_.insert(made_.end(), outputs.begin(), outputs.end());
    }
    return rewriter_.finish();
  }

 private:
  // One value of the old graph for each iteration.
  using Iterations = std::vector<int>;

  struct Rolled {
    Mapped all;
    bool has_rows = false;  // Whether it follows from a row of the batch in each iteration.
  };

  // Calls `build`, whose nodes take the name and the place of `node`.
  template <typename Build>
  auto in_place_of(const Node& node, const Build& build) {
    rewriter_.begin(node);
    const size_t first = rewriter_.ir()->nodes.size();
    auto result = build();
    place_like(node, *rewriter_.ir(), first);
    return result;
  }

  Tensor reroll_join(const Node& node) {
    const Iterations pieces = ends_.joined_by(node);
    if (pieces.empty()) return {};
    const Rolled rolled = roll(pieces, 0);
    if (!rolled.has_rows) return {};
    const Shape& shape = ir_.type(node.outputs[0]).shape;
    return in_place_of(node, [&] {
      return moved(rolled.all.tensor, axis_of(node.attrs, shape.size()), false).reshape(shape);
    });
  }

  Tensor reroll_sum(const Node& node) {
    const Sum sum = ends_.summed_by(node);
    std::vector<Rolled> rolled;
    for (const Sum::Group& group : sum.groups) rolled.push_back(roll(group.terms, 0));
    if (std::ranges::none_of(rolled, &Rolled::has_rows)) return {};
    return in_place_of(node, [&] {
      Tensor total;
      for (size_t g = 0; g < rolled.size(); ++g) {
        const Tensor part = rolled[g].all.stacked(std::ssize(sum.groups[g].terms)).sum({0});
        const Tensor term = sum.groups[g].is_negative ? -part : part;
        total = total ? total + term : term;
      }
      return sum.constant == 0 ? total : total + sum.constant;
    });
  }

  Rolled roll(Iterations values, int depth) {
    for (int& value : values) value = firsts_[value];
    if (std::ranges::count(values, values[0]) == std::ssize(values)) return {{made_[values[0]]}};
    if (const auto known = rolled_.find(values); known != rolled_.end()) return known->second;
    std::optional<Rolled> rolled = depth < kDeepestBody ? roll_nodes(values, depth) : std::nullopt;
    if (!rolled) {
      Tensors parts;
      for (const int value : values) parts.push_back(made_[value]);
      rewriter_.begin(ir_.producer(values[0]));
      rolled = Rolled{{ops::stack(parts, 0), true}};
    }
    return rolled_[values] = *rolled;
  }

  // Whether two nodes could be one line of a loop's body. A slice may start elsewhere.
  bool are_alike(int a, int b) const {
    const Node& x = ir_.producer(a);
    const Node& y = ir_.producer(b);
    if (x.op != y.op || has_strategy(y) || placement_of(x) != placement_of(y) ||
        ir_.types(x.inputs) != ir_.types(y.inputs) || ir_.type(a) != ir_.type(b) ||
        a - x.outputs[0] != b - y.outputs[0])
      return false;
    Attrs attrs = y.attrs;
    if (x.op->is(Movement::kSlice)) attrs["start"] = x.attrs.at("start");
    return x.attrs == attrs;
  }

  std::optional<Rolled> roll_nodes(const Iterations& values, int depth) {
    const Node& node = ir_.producer(values[0]);
    const auto is_alike = [&](int value) { return are_alike(values[0], value); };
    if (!trace_.pooled[values[0]] || !std::ranges::all_of(values, is_alike)) return std::nullopt;
    std::vector<Mapped> inputs;
    bool has_rows = false;
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      Iterations operands;
      for (const int value : values) operands.push_back(ir_.producer(value).inputs[slot]);
      const Rolled operand = roll(operands, depth + 1);
      inputs.push_back(operand.all);
      has_rows |= operand.has_rows;
    }
    const bool is_slice = node.op->is(Movement::kSlice);
    if (!has_rows && !(is_slice && !inputs[0].is_stacked)) return std::nullopt;
    const Tensor result = in_place_of(node, [&] {
      if (is_slice) return has_rows ? slices(values, inputs[0]) : rows(values, inputs[0].tensor);
      if (node.op->is(kDropsOut)) return dropout(values, inputs[0].tensor);
      const auto outputs =
          vmap(*node.op, node.attrs, inputs, ir_.types(node.outputs), std::ssize(values));
      return outputs ? outputs->at(values[0] - node.outputs[0]) : Tensor();
    });
    return result ? std::optional(Rolled{{result, true}, true}) : std::nullopt;
  }

  int64_t start_of(int slice, int64_t extent) const {
    const auto start = attr<int64_t>(ir_.producer(slice).attrs, "start");
    return start < 0 ? start + extent : start;
  }

  // Slices of one tensor at even distances along its batch, as in h[b], h[B + b] or h[2 * b + 1].
  Tensor rows(const Iterations& values, const Tensor& whole) const {
    const Node& node = ir_.producer(values[0]);
    const int64_t axis = axis_of(node.attrs, whole.ndim());
    const int64_t extent = whole.shape()[axis];
    const int64_t count = std::ssize(values);
    const auto length = attr<int64_t>(node.attrs, "length");
    const int64_t first = start_of(values[0], extent);
    const int64_t stride = start_of(values[1], extent) - first;
    if (trace_.axes[node.inputs[0]].dim != axis || attr<int64_t>(node.attrs, "step") != 1 ||
        length == 0 || stride < length)
      return {};
    for (int64_t b = 0; b < count; ++b) {
      if (start_of(values[b], extent) != first + b * stride) return {};
    }
    const int64_t offset = stride == length ? 0 : first % stride;
    if (offset + length > stride || first - offset + count * stride > extent) return {};
    const auto part = [](const Tensor& x, int64_t dim, int64_t start, int64_t size) {
      return size == x.shape()[dim] ? x : ops::narrow(x, dim, start, size);
    };
    const Tensor blocks =
        with_factors(part(whole, axis, first - offset, count * stride), {axis}, {count, stride});
    return moved(part(blocks, axis + 1, offset, length), axis, true);
  }

  // A slice within each sample. If its start is not the same in all, it becomes a look-up.
  Tensor slices(const Iterations& values, const Mapped& x) const {
    const Node& node = ir_.producer(values[0]);
    const int64_t axis = axis_of(node.attrs, x.shape().size());
    const auto length = attr<int64_t>(node.attrs, "length");
    const auto step = attr<int64_t>(node.attrs, "step");
    Shape starts;
    for (const int value : values) starts.push_back(start_of(value, x.shape()[axis]));
    if (std::ranges::count(starts, starts[0]) == std::ssize(starts))
      return strided(x.tensor, axis + 1, starts[0], length, step);
    Tensors places;
    for (const int64_t start : starts) places.push_back(iota(x.tensor, length) * step + start);
    return vmap(builtin_op("Gather"), {{"axis", axis}, {"along", false}},
                {x, {ops::stack(places, 0), true}}, ir_.types(node.outputs), std::ssize(values))
        .value_or(Tensors(1))[0];
  }

  // Each iteration's own node still draws its mask, so the masks keep their bits.
  Tensor dropout(const Iterations& values, const Tensor& x) {
    const Attrs& attrs = ir_.producer(values[0]).attrs;
    Tensors masks;
    for (const int value : values) {
      rewriter_.begin(ir_.producer(value));
      masks.push_back(dropped_elements(x, attrs, ir_.type(value).shape));
    }
    return drop(x, ops::stack(masks, 0), attrs);
  }

  const Ir& ir_;
  const BatchTrace& trace_;
  LoopEnds ends_;
  // A loop's body often repeats what does not depend on the sample, as in `w.T`.
  std::vector<int> firsts_;
  Rewriter rewriter_;
  Tensors made_;  // For each old value so far.
  std::map<Iterations, Rolled> rolled_;
};

// The number of slices that lose the batch's dimension. A loop makes one in each iteration.
int count_rows_taken(const Ir& ir, const BatchTrace& trace) {
  int count = 0;
  for (const Node& node : ir.nodes) {
    if (node.op->moves_elements() && !node.inputs.empty() && trace.axes[node.inputs[0]] &&
        trace.pooled[node.outputs[0]])
      count += static_cast<int>(node.outputs.size());
  }
  return count;
}

}  // namespace

std::optional<Rewritten> reroll_sample_loops(const Ir& ir, const BatchTrace& before,
                                             const Constants& constants,
                                             const std::vector<int>& roots, bool training) {
  if (count_rows_taken(ir, before) < 2) return std::nullopt;
  const Rewritten decomposed = decompose_views(ir, before);
  const BatchTrace trace = trace_batch(*decomposed.ir, constants);
  Rewritten rolled;
  try {
    rolled = Reroller(*decomposed.ir, trace).run();
  } catch (const ValueError&) {
    return std::nullopt;  // Another dimension would pass a limit on a tensor's rank or size.
  }
  Rewritten result = keep_needed(decomposed, std::move(rolled), roots, training);
  if (trace_batch(*result.ir, constants).meetings >= before.meetings) return std::nullopt;
  return result;
}

}  // namespace shardwright::internal
