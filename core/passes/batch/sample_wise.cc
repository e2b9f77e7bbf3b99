#include "core/passes/batch/sample_wise.h"

#include <algorithm>

#include "core/graph/marks.h"
#include "core/passes/batch/sample_slices.h"

namespace shardwright::internal {
namespace {

// The attributes that a sample-wise node has beside those of the op that it stands for.
constexpr const char* kOpAttr = "$op";
constexpr const char* kInputAxesAttr = "$input_axes";
constexpr const char* kOutputAxesAttr = "$output_axes";
constexpr const char* kOffsetsAttr = "$offsets";  // Only on a look-up whose offsets are assumed.
constexpr const char* kAllowedAttr = "$allowed";
constexpr const char* kGroupsAttr = "$groups";  // On an Input.

Shape as_numbers(const BatchAxes& axes) {
  Shape numbers;
  for (const BatchAxis& axis : axes)
    numbers.insert(numbers.end(), {axis.dim, axis.outer, axis.size, axis.inner});
  return numbers;
}

BatchAxes axes_in(const Attrs& attrs, const char* name) {
  const auto& numbers = attr<Shape>(attrs, name);
  BatchAxes axes;
  for (size_t i = 0; i < numbers.size(); i += 4)
    axes.push_back({numbers[i], numbers[i + 1], numbers[i + 2], numbers[i + 3]});
  return axes;
}

// The node that a sample-wise one stands for, without its operands.
Node original_of(Attrs attrs) {
  const Op& op = builtin_op(attr<std::string>(attrs, kOpAttr));
  for (const char* name : {kOpAttr, kInputAxesAttr, kOutputAxesAttr, kOffsetsAttr, kAllowedAttr})
    attrs.erase(name);
  return {.op = &op, .attrs = std::move(attrs)};
}

Tensors applied(const Node& node, const std::shared_ptr<Ir>& ir, const Tensors& inputs) {
  return apply(ir, {.op = node.op, .attrs = node.attrs, .inputs = values_of(inputs)});
}

// Applies a slice or a join, or a composite whose parts may be such.
Tensors move_by_sample(const Node& node, const Tensors& inputs, const SampleWise& axes) {
  const std::shared_ptr<Ir>& ir = TensorAccess::ir(inputs[0]);
  if (!node.op->decomposes() || node.op->rule_fn)
    return {slice_by_sample(*node.op, node.attrs, inputs, axes.inputs, axes.outputs[0])};
  const Decomposed decomposed = decompose_alone(*node.op, ir->types(values_of(inputs)), node.attrs);
  const std::map<int, SampleWise> sample_wise = trace_parts(*decomposed.ir, axes.inputs);
  Tensors made = inputs;  // For each value of the parts.
  const auto tensors_for = [&](const std::vector<int>& values) {
    Tensors tensors;
    for (const int value : values) tensors.push_back(made[value]);
    return tensors;
  };
  for (int n = static_cast<int>(inputs.size()); n < std::ssize(decomposed.ir->nodes); ++n) {
    const Node& part = decomposed.ir->nodes[n];
    const auto found = sample_wise.find(n);
    const Tensors results = found == sample_wise.end()
                                ? applied(part, ir, tensors_for(part.inputs))
                                : move_by_sample(part, tensors_for(part.inputs), found->second);
    made.insert(made.end(), results.begin(), results.end());
  }
  return tensors_for(decomposed.outputs);
}

Tensors parts_of(const Tensors& inputs, const Attrs& attrs) {
  const Node node = original_of(attrs);
  const SampleWise axes{axes_in(attrs, kInputAxesAttr), axes_in(attrs, kOutputAxesAttr)};
  if (!is_lookup(*node.op)) return move_by_sample(node, inputs, axes);
  return {look_up_by_sample(*node.op, node.attrs, inputs, axes.inputs)};
}

// The original's rule, in which each dimension that has samples is three indices. The middle one is
// the same in all operands.
Rule rule_with_samples(const Types& inputs, const Attrs& attrs) {
  const std::shared_ptr<Ir> alone = apply_alone(original_of(attrs), inputs, {});
  Rule rule = rule_of(*alone, alone->nodes.back());
  int samples = -1;
  const auto expose = [&](std::vector<Rule::Dims>& operands, const BatchAxes& axes) {
    for (size_t i = 0; i < axes.size(); ++i) {
      if (!axes[i]) continue;
      if (samples < 0) samples = rule.add(axes[i].size);
      for (const int index : operands[i][axes[i].dim]) rule.indices[index].shardable = false;
      operands[i][axes[i].dim] = {rule.add(axes[i].outer, false), samples,
                                  rule.add(axes[i].inner, false)};
    }
  };
  expose(rule.inputs, axes_in(attrs, kInputAxesAttr));
  expose(rule.outputs, axes_in(attrs, kOutputAxesAttr));
  return rule;
}

// To the search it is a view, which follows its neighbours and never gets a strategy.
const Op& sample_wise_op() {
  static const Op op = [] {
    Op made("SampleWise");
    made.inputs({"operands..."}).traits(kFree).composite(parts_of);
    made.node_rule_fn = rule_with_samples;
    return made;
  }();
  return op;
}

bool is_sample_wise(const Node& node) { return node.op == &sample_wise_op(); }

}  // namespace

void mark_sample_wise(Ir& ir, const BatchTrace& trace) {
  for (const auto& [n, axis] : trace.grouped_inputs)
    ir.nodes[n].attrs[kGroupsAttr] = as_numbers({axis});
  for (const auto& [n, axes] : trace.nodes) {
    Node& node = ir.nodes[n];
    if (node.marks && !node.marks->in_strategy.empty()) continue;
    node.attrs[kOpAttr] = node.op->name;
    node.attrs[kInputAxesAttr] = as_numbers(axes.inputs);
    node.attrs[kOutputAxesAttr] = as_numbers(axes.outputs);
    if (axes.lookup && !axes.lookup->offsets.empty()) {
      node.attrs[kOffsetsAttr] = axes.lookup->offsets;
      node.attrs[kAllowedAttr] = Shape{axes.lookup->allowed.begin, axes.lookup->allowed.end};
    }
    node.op = &sample_wise_op();
    node.body = nullptr;
  }
}

BatchAxis samples_of_input(const Ir& ir, const Node& input) {
  if (input.attrs.contains(kGroupsAttr)) return axes_in(input.attrs, kGroupsAttr)[0];
  const auto dim = attr<int64_t>(input.attrs, "batch_dim");
  return dim < 0 ? BatchAxis() : BatchAxis{dim, 1, ir.type(input.outputs[0]).shape[dim], 1};
}

bool has_sample_wise(const Ir& ir) { return std::ranges::any_of(ir.nodes, is_sample_wise); }

SampleWiseDecomposed decompose_sample_wise(const Ir& ir, bool assume_offsets) {
  SampleWiseDecomposed result;
  Rewriter rewriter(ir);
  for (const Node& node : ir.nodes) {
    if (!is_sample_wise(node)) {
      rewriter.keep(node);
      continue;
    }
    const Tensors inputs = rewriter.begin(node);
    if (node.attrs.contains(kOffsetsAttr)) {
      if (!assume_offsets) {
        rewriter.replace(node, applied(original_of(node.attrs), rewriter.ir(), inputs));
        continue;
      }
      const auto& allowed = attr<Shape>(node.attrs, kAllowedAttr);
      result.assumed.push_back(
          {node.origin, attr<std::string>(node.attrs, kOffsetsAttr), {allowed[0], allowed[1]}});
    }
    rewriter.replace(node, parts_of(inputs, node.attrs));
  }
  result.graph = rewriter.finish();
  return result;
}

}  // namespace shardwright::internal
