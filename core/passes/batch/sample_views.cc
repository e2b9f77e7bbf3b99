#include "core/passes/batch/sample_views.h"

#include <utility>

#include "core/graph/marks.h"
#include "core/op/builders.h"
#include "core/ops/elementwise.h"
#include "core/ops/structure.h"
#include "core/passes/simplify.h"

namespace shardwright::internal {
namespace {

bool is_composite_view(const Op& op) {
  return op.moves_elements() && op.decomposes() && !op.rule_fn;
}

// Applies an op that only moves elements as its parts, such as Narrow, Reshape and Concat.
Tensors apply_in_parts(const std::shared_ptr<Ir>& ir, const Node& node, const Tensors& inputs) {
  if (!is_composite_view(*node.op))
    return apply(ir, {.op = node.op, .attrs = node.attrs, .inputs = values_of(inputs)});
  const Decomposed decomposed = decompose_alone(*node.op, ir->types(values_of(inputs)), node.attrs);
  Tensors made = inputs;
  const auto tensors_for = [&](const std::vector<int>& values) {
    Tensors tensors;
    for (const int value : values) tensors.push_back(made[value]);
    return tensors;
  };
  for (size_t n = inputs.size(); n < decomposed.ir->nodes.size(); ++n) {
    const Node& part = decomposed.ir->nodes[n];
    const bool is_idle = part.op->is(Movement::kIdentity) && part.outputs != decomposed.outputs;
    const Tensors operands = tensors_for(part.inputs);
    const Tensors results = is_idle ? operands : apply_in_parts(ir, part, operands);
    made.insert(made.end(), results.begin(), results.end());
  }
  return tensors_for(decomposed.outputs);
}

std::vector<int> mapped(std::vector<int> values, const std::vector<int>& map) {
  for (int& value : values) value = map[value];
  return values;
}

}  // namespace

bool has_strategy(const Node& node) {
  return node.marks && !node.marks->in_strategy.empty() && !node.marks->searched;
}

void place_like(const Node& original, Ir& ir, size_t first) {
  if (!original.marks) return;
  const auto marks = std::make_shared<Marks>();
  marks->stage = original.marks->stage;
  marks->recompute = original.marks->recompute;
  for (size_t n = first; n < ir.nodes.size(); ++n) ir.nodes[n].marks = marks;
}

Rewritten decompose_views(const Ir& ir, const BatchTrace& trace) {
  Rewriter rewriter(ir);
  for (const Node& node : ir.nodes) {
    if (!is_composite_view(*node.op) || !trace.pooled[node.outputs[0]] || has_strategy(node)) {
      rewriter.keep(node);
      continue;
    }
    const size_t first = rewriter.ir()->nodes.size();
    rewriter.replace(node, apply_in_parts(rewriter.ir(), node, rewriter.begin(node)));
    place_like(node, *rewriter.ir(), first);
  }
  return rewriter.finish();
}

Rewritten keep_needed(const Rewritten& first, Rewritten second, const std::vector<int>& roots,
                      bool training) {
  const std::vector<int> map = mapped(first.map, second.map);
  Rewritten result = drop_unused(std::move(*second.ir), mapped(roots, map), training);
  result.map = mapped(map, result.map);
  return result;
}

Tensor dropped_elements(const Tensor& like, const Attrs& attrs, const Shape& shape) {
  const Tensor ones = ops::broadcast_to(scalar(like, 1.0, like.dtype()), shape);
  return ops::equal(apply("Dropout", {ones}, attrs), 0);
}

Tensor drop(const Tensor& x, const Tensor& dropped, const Attrs& attrs) {
  const auto p = attr<double>(attrs, "p");
  return ops::where(dropped, 0, x * (p < 1 ? 1 / (1 - p) : 0));
}

}  // namespace shardwright::internal
