#include "core/passes/batch/sample_subsets.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "core/op/attributes.h"
#include "core/op/builders.h"
#include "core/ops/elementwise.h"
#include "core/ops/structure.h"
#include "core/passes/batch/row_subset.h"
#include "core/passes/batch/sample_views.h"

namespace shardwright::internal {
namespace {

// All the selections together may compute this many more batches, in this many subsets.
constexpr double kMostBatches = 2;
constexpr size_t kMostSubsets = 4;

std::vector<bool> from_parameters(const Ir& ir) {
  std::vector<bool> follows(ir.values.size());
  for (const Node& node : ir.nodes) {
    const bool is_from = is_parameter(node) || std::ranges::any_of(node.inputs, [&](int input) {
                           return follows[input];
                         });
    for (const int output : node.outputs) follows[output] = is_from;
  }
  return follows;
}

// The dimension in which `output` has rows that the node took from a batch, or -1.
int64_t selected_dim(const Ir& ir, const BatchTrace& trace, const Node& node, int output) {
  const auto batch =
      std::ranges::find_if(node.inputs, [&](int input) { return !!trace.axes[input]; });
  if (batch == node.inputs.end()) return -1;
  const int64_t dim = trace.axes[*batch].dim;
  const Shape& from = ir.type(*batch).shape;
  const Shape& to = ir.type(output).shape;
  const bool selects = node.op->is(IndexedAccess::kGatherSlices) ||
                       (node.op->moves_elements() && !node.op->is(kKeepsOrder));
  return selects && trace.pooled[output] && to.size() == from.size() && to[dim] > 1 ? dim : -1;
}

class SelectionPusher {
 public:
  SelectionPusher(const Ir& ir, const BatchTrace& trace)
      : ir_(ir), trace_(trace), from_parameter_(from_parameters(ir)), rewriter_(ir) {}

  std::optional<Rewritten> run() {
    for (const Node& node : ir_.nodes) {
      const Tensor pushed = selects_activations(node) ? push_up(node) : Tensor();
      if (batches_ > kMostBatches || subsets_.size() > kMostSubsets) return std::nullopt;
      const Tensors outputs =
          pushed ? Tensors{pushed} : rewriter_.copy(node, rewriter_.begin(node));
      rewriter_.replace(node, outputs);
      made_.insert(made_.end(), outputs.begin(), outputs.end());
    }
    return batches_ > 0 ? std::optional(rewriter_.finish()) : std::nullopt;
  }

 private:
  // An old value, and where it has its samples.
  using Rows = std::pair<int, BatchAxis>;

  // Some samples, and what has been computed for them alone.
  struct Subset {
    Tensor samples;  // Their numbers in the batch.
    std::map<Rows, Tensor> values;
  };

  bool selects_activations(const Node& node) const {
    const Op& op = *node.op;
    const bool gathers = op.is(IndexedAccess::kGatherSlices) && !op.is(kWrapsIds);
    if ((!op.is(Movement::kSlice) && !op.is(Movement::kFlip) && !gathers) || has_strategy(node) ||
        trace_.nodes.contains(ir_.values[node.outputs[0]].node))
      return false;
    const BatchAxis& axis = trace_.axes[node.inputs[0]];
    if (!axis || !from_parameter_[node.inputs[0]] || ir_.type(node.outputs[0]).bytes() == 0)
      return false;
    const size_t rank = ir_.type(node.inputs[0]).shape.size();
    if (op.is(Movement::kFlip)) return chosen_dims(attr<Axes>(node.attrs, "axes"), rank)[axis.dim];
    return axis_of(node.attrs, rank) == axis.dim &&
           (op.is(Movement::kSlice) ||
            (!from_parameter_[node.inputs[1]] && !node.attrs.contains("padding_idx")));
  }

  // The rows that the node takes, in order. One that lies outside the batch is -1.
  Tensor rows_taken(const Node& node, const BatchAxis& axis) const {
    const Tensor beside = made_[node.inputs[0]];
    if (node.op->is(Movement::kFlip)) return (axis.extent() - 1) - iota(beside, axis.extent());
    if (node.op->is(Movement::kSlice)) {
      const auto start = attr<int64_t>(node.attrs, "start");
      return iota(beside, attr<int64_t>(node.attrs, "length")) * attr<int64_t>(node.attrs, "step") +
             (start < 0 ? start + axis.extent() : start);
    }
    const Tensor ids = made_[node.inputs[1]].astype(DType::kInt64).reshape({-1});
    return ops::where(ids < axis.extent(), ops::maximum(ids, -1), -1);
  }

  Tensor push_up(const Node& node) {
    const BatchAxis& axis = trace_.axes[node.inputs[0]];
    rewriter_.begin(node);
    const Tensor rows = rows_taken(node, axis);
    const int64_t count = rows.shape()[0];
    // Selections of the same samples share their work.
    const int ids = node.op->is(IndexedAccess::kGatherSlices) ? node.inputs[1] : -1;
    const auto key = std::tuple(node.op, node.attrs, ids, axis.outer, axis.size, axis.inner);
    const double batches =
        subsets_.contains(key) ? 0 : static_cast<double>(count) / static_cast<double>(axis.size);
    Subset subset = subsets_.contains(key)
                        ? subsets_.at(key)
                        : Subset{ops::floor_divide(rows, axis.inner) % axis.size, {}};
    const Tensor chosen = compute({node.inputs[0], axis}, subset);
    if (!chosen) return {};
    subsets_[key] = std::move(subset);
    batches_ += batches;

    // Each of the chosen samples now gives one of its own rows.
    rewriter_.begin(node);
    const size_t first = rewriter_.ir()->nodes.size();
    const Tensor grouped = group_by_sample(chosen, {axis.dim, axis.outer, count, axis.inner});
    const Tensor within = ops::floor_divide(rows, axis.period()) * axis.inner + rows % axis.inner;
    Shape picked = grouped.shape();
    picked[axis.dim + 1] = 1;
    const Tensor index = along_axis(ops::where(rows < 0, -1, within), axis.dim, grouped);
    Tensor result =
        apply("Pick", {grouped, ops::broadcast_to(index, picked)}, {{"axis", axis.dim + 1}})
            .reshape(ir_.type(node.outputs[0]).shape);
    if (node.op->is(Movement::kFlip)) result = flip_other_dims(node, result, axis.dim);
    place_like(node, *rewriter_.ir(), first);
    return result;
  }

  static Tensor flip_other_dims(const Node& node, Tensor x, int64_t dim) {
    const std::vector<bool> flipped = chosen_dims(attr<Axes>(node.attrs, "axes"), x.ndim());
    for (int64_t d = 0; d < x.ndim(); ++d) {
      if (flipped[d] && d != dim) x = ops::flip(x, {d});
    }
    return x;
  }

  // Walks back from `wanted` to what depends on no parameter, and then builds the nodes between for
  // the subset. It gives nothing if one of them needs the other samples.
  Tensor compute(const Rows& wanted, Subset& subset) {
    std::map<Rows, std::optional<BatchAxes>> needed;  // With the axes of their nodes' inputs.
    std::vector<Rows> waiting = {wanted};
    while (!waiting.empty()) {
      const Rows rows = waiting.back();
      waiting.pop_back();
      if (subset.values.contains(rows) || needed.contains(rows)) continue;
      const auto& [value, axis] = rows;
      const Node& node = ir_.producer(value);
      std::optional<BatchAxes>& inputs = needed[rows];
      if (!from_parameter_[value] || !(trace_.axes[value] || trace_.pooled[value])) continue;
      inputs = sample_axes_of_inputs(ir_, node, value, axis);
      if (!inputs) return {};
      for (size_t slot = 0; slot < inputs->size(); ++slot) {
        if ((*inputs)[slot]) waiting.emplace_back(node.inputs[slot], (*inputs)[slot]);
      }
    }
    for (const auto& [rows, inputs] : needed) {
      const auto& [value, axis] = rows;
      rewriter_.begin(ir_.producer(value));
      subset.values[rows] =
          inputs ? reapply(rows, *inputs, subset) : take(made_[value], axis, subset.samples);
    }
    return subset.values.at(wanted);
  }

  static Tensor take(const Tensor& x, const BatchAxis& axis, const Tensor& samples) {
    const Tensor factors = with_factors(x, axis, {axis.outer, axis.size, axis.inner});
    return ops::gather(factors, samples, axis.dim + 1)
        .reshape(with_sample_count(x.shape(), axis, samples.shape()[0]));
  }

  Tensor reapply(const Rows& rows, const BatchAxes& axes, const Subset& subset) {
    const auto& [value, axis] = rows;
    Node node = ir_.producer(value);
    Tensors inputs;
    for (size_t slot = 0; slot < axes.size(); ++slot) {
      const int input = node.inputs[slot];
      inputs.push_back(axes[slot] ? subset.values.at({input, axes[slot]}) : made_[input]);
    }
    const Shape& whole = ir_.type(value).shape;
    if (node.op->is(kDropsOut)) {
      const Tensor dropped = dropped_elements(inputs[0], node.attrs, whole);
      return drop(inputs[0], take(dropped, axis, subset.samples), node.attrs);
    }
    const int output = value - node.outputs[0];
    if (node.op->is(kKeepsOrder)) node.op = &builtin_op("Reshape");
    node.attrs = attrs_for_result(node, with_sample_count(whole, axis, subset.samples.shape()[0]));
    node.body = nullptr;
    return rewriter_.reapply(std::move(node), inputs)[output];
  }

  const Ir& ir_;
  const BatchTrace& trace_;
  std::vector<bool> from_parameter_;
  Rewriter rewriter_;
  Tensors made_;  // For each old value so far.
  std::map<std::tuple<const Op*, Attrs, int, int64_t, int64_t, int64_t>, Subset> subsets_;
  double batches_ = 0;
};

}  // namespace

std::optional<Rewritten> start_batches(const Ir& ir, const BatchTrace& trace) {
  if (trace.meetings == 0) return std::nullopt;
  std::vector<bool> is_done = from_parameters(ir);
  for (const Node& node : ir.nodes) {
    if (starts_batch(node) && !node.inputs.empty()) is_done[node.inputs[0]] = true;
  }
  Rewriter rewriter(ir);
  for (const Node& node : ir.nodes) {
    Tensors outputs = rewriter.copy(node, rewriter.begin(node));
    for (size_t k = 0; k < outputs.size(); ++k) {
      const int64_t dim = selected_dim(ir, trace, node, node.outputs[k]);
      if (dim >= 0 && !is_done[node.outputs[k]] && !has_strategy(node))
        outputs[k] = apply("Identity", {outputs[k]}, {{"batch_dim", dim}});
    }
    rewriter.replace(node, outputs);
  }
  if (rewriter.ir()->nodes.size() == ir.nodes.size()) return std::nullopt;
  return rewriter.finish();
}

std::optional<Rewritten> push_up_selections(const Ir& ir, const BatchTrace& before,
                                            const Constants& constants,
                                            const std::vector<int>& roots, bool training) {
  if (before.meetings == 0) return std::nullopt;
  const Rewritten decomposed = decompose_views(ir, before);
  const BatchTrace trace = trace_batch(*decomposed.ir, constants);
  std::optional<Rewritten> pushed = SelectionPusher(*decomposed.ir, trace).run();
  if (!pushed) return std::nullopt;
  return keep_needed(decomposed, std::move(*pushed), roots, training);
}

}  // namespace shardwright::internal
