// Ops for what an imported module has beside plain arithmetic: a backward pass of its own, and
// branches on whether it is training.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// The inputs of a CustomGradient node, in their order.
struct CustomInputs {
  Tensors values;        // What the node gives.
  Tensors placeholders;  // One for each value. It stands for that value's gradient.
  Tensors arguments;     // What gets a gradient.
  Tensors formulas;      // One for each argument: its gradient, computed from the placeholders.
};

CustomInputs split_inputs(const Tensors& inputs, const Attrs& attrs) {
  const int64_t count = attr<int64_t>(attrs, "values");
  if (count < 1 || count >= std::ssize(inputs) / 2 || inputs.size() % 2 != 0)
    throw ValueError(fmt::format("{} inputs do not suit {} values", inputs.size(), count));
  const auto placeholders = inputs.begin() + count;
  const auto arguments = placeholders + count;
  const auto formulas = arguments + (inputs.end() - arguments) / 2;
  CustomInputs parts{{inputs.begin(), placeholders},
                     {placeholders, arguments},
                     {arguments, formulas},
                     {formulas, inputs.end()}};
  if (!std::ranges::equal(parts.values, parts.placeholders, {}, &Tensor::shape, &Tensor::shape) ||
      !std::ranges::equal(parts.arguments, parts.formulas, {}, &Tensor::shape, &Tensor::shape)) {
    throw ValueError("a gradient does not have the shape of its tensor");
  }
  return parts;
}

// Copies the nodes between the placeholders and the formulas into the backward pass, with the real
// gradients for the placeholders. The originals lose their only reader when the node is decomposed.
Tensors custom_gradient(const Backward& b) {
  const CustomInputs parts = split_inputs(b.inputs, b.attrs);
  const std::shared_ptr<Ir>& ir = TensorAccess::ir(b.x());
  std::map<int, int> copies;
  for (size_t k = 0; k < b.grads.size(); ++k) {
    copies[TensorAccess::value(parts.placeholders[k])] =
        TensorAccess::value(converted(b.grads[k], parts.placeholders[k].dtype()));
  }
  const auto is_copied = [&](int value) { return copies.contains(value); };
  const auto copy_of = [&](int value) { return is_copied(value) ? copies.at(value) : value; };
  const int end = ir->values[TensorAccess::value(b.y())].node;
  for (int n = ir->values[copies.begin()->first].node; n < end; ++n) {
    if (std::ranges::none_of(ir->nodes[n].inputs, is_copied)) continue;
    // Not a reference, as the list of nodes grows.
    const Node original = ir->nodes[n];
    Node copy{.op = original.op, .attrs = original.attrs, .inputs = original.inputs};
    for (int& input : copy.inputs) input = copy_of(input);
    const std::vector<int> results = values_of(apply(ir, std::move(copy)));
    for (size_t k = 0; k < results.size(); ++k) copies[original.outputs[k]] = results[k];
  }
  Tensors grads(2 * parts.values.size());
  for (const Tensor& formula : parts.formulas)
    grads.push_back(TensorAccess::make(ir, copy_of(TensorAccess::value(formula))));
  return grads;
}

Tensor if_training(const Tensors& x, const Attrs& attrs) {
  if (!attr<bool>(attrs, "training")) throw PlanError(attr<std::string>(attrs, "refusal"));
  if (x.back().shape() != x[0].shape() || x.back().dtype() != x[0].dtype())
    throw ValueError("its inputs differ in shape or type");
  return ops::identity(x[0]);
}

}  // namespace

void declare_imported(OpList& op) {
  // Its values, with a gradient that other nodes of the graph spell out. Only the arguments may
  // depend on a trainable parameter, so the caller detaches the other inputs.
  op("CustomGradient")
      .inputs({"inputs..."})
      .traits(kTakesHalves)
      .attr("values", int64_t{1})
      .composite([](const Tensors& inputs, const Attrs& attrs) {
        Tensors values = split_inputs(inputs, attrs).values;
        for (Tensor& value : values) value = ops::identity(value);
        return values;
      })
      .gradient(custom_gradient);
  // x in training, and `otherwise` in evaluation, for which the simplifier folds it. With no
  // `otherwise`, evaluating it is an error whose text is "refusal".
  op("IfTraining")
      .inputs({"x", "otherwise?"})
      .attr("training", true)
      .attr("refusal", std::string())
      .evaluates_to(1)
      .eliminates([](const Types&, const Attrs&) { return 0; })
      .composite(if_training);
}

}  // namespace shardwright::internal
