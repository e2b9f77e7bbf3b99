#include "core/passes/batch/sample_slices.h"

#include <algorithm>

#include "core/op/attributes.h"
#include "core/ops/structure.h"

namespace shardwright::internal {
namespace {

int64_t start_of(const Attrs& attrs, int64_t extent) {
  const auto start = attr<int64_t>(attrs, "start");
  return start < 0 ? start + extent : start;
}

BatchAxis after_concat(const Types& types, const BatchAxes& inputs) {
  BatchAxis result = *std::ranges::find_if(inputs, &BatchAxis::operator bool);
  result.outer = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t extent = types[i].shape[result.dim];
    const BatchAxis part = {result.dim, extent / result.period(), result.size, result.inner};
    if (part.extent() != extent || (inputs[i] && inputs[i] != part)) return {};
    result.outer += part.outer;
  }
  return result;
}

// A slice takes either whole batches, as x[B:] does, or the same rows of each sample, as x[0::2].
BatchAxis after_narrow(const Attrs& attrs, BatchAxis axis) {
  const int64_t start = start_of(attrs, axis.extent());
  const auto length = attr<int64_t>(attrs, "length");
  const auto step = attr<int64_t>(attrs, "step");
  if (step > 1) {
    if (axis.inner % step != 0 || length * step != axis.extent()) return {};
    axis.inner /= step;
    return axis;
  }
  if (length == 0 || start % axis.period() != 0 || length % axis.period() != 0) return {};
  axis.outer = length / axis.period();
  return axis;
}

BatchAxis after_place(const Attrs& attrs, BatchAxis axis) {
  const auto size = attr<int64_t>(attrs, "size");
  if (attr<int64_t>(attrs, "step") != 1 || attr<int64_t>(attrs, "start") % axis.period() != 0 ||
      size == 0 || size % axis.period() != 0)
    return {};
  axis.outer = size / axis.period();
  return axis;
}

}  // namespace

bool slices_along_batch(const Ir& ir, const Node& node, const BatchAxes& inputs) {
  const Op& op = *node.op;
  if (!op.is(Movement::kSlice) && !op.is(Movement::kPad) && !op.is(Movement::kConcat)) return false;
  const auto first = std::ranges::find_if(inputs, &BatchAxis::operator bool);
  const Shape& shape = ir.type(node.inputs[0]).shape;
  return first != inputs.end() && first->dim == axis_of(node.attrs, shape.size());
}

BatchAxis axis_after_slicing(const Op& op, const Attrs& attrs, const Types& types,
                             const BatchAxes& inputs) {
  if (op.is(Movement::kConcat)) return after_concat(types, inputs);
  return op.is(Movement::kSlice) ? after_narrow(attrs, inputs[0]) : after_place(attrs, inputs[0]);
}

Tensor slice_by_sample(const Op& op, const Attrs& attrs, const Tensors& inputs,
                       const BatchAxes& axes, const BatchAxis& result) {
  Shape shape = inputs[0].shape();
  shape[result.dim] = result.extent();
  if (op.is(Movement::kSlice) && attr<int64_t>(attrs, "step") > 1) {
    const Tensor rows =
        with_factors(inputs[0], result, {result.extent(), attr<int64_t>(attrs, "step")});
    return ops::narrow(rows, result.dim + 1, start_of(attrs, axes[0].extent()), 1).reshape(shape);
  }
  const int64_t period = result.period();
  Tensors batches;
  for (const Tensor& input : inputs)
    batches.push_back(with_factors(input, result, {input.shape()[result.dim] / period, period}));
  Attrs in_batches = attrs;
  in_batches["axis"] = result.dim;
  for (const char* name : {"start", "length", "size"}) {
    if (!op.is(Movement::kConcat) && attrs.contains(name))
      in_batches[name] = attr<int64_t>(attrs, name) / period;
  }
  return apply(TensorAccess::ir(inputs[0]),
               {.op = &op, .attrs = std::move(in_batches), .inputs = values_of(batches)})[0]
      .reshape(shape);
}

}  // namespace shardwright::internal
