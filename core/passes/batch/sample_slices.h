// Slices, joins and padding along the batch that treat every sample alike. Once the samples are a
// dimension of their own, each works along another one: cat([a, b]) is a stack and a reshape, and
// x[B:] of the result is the second element of that stack.
#pragma once

#include "core/passes/batch/batch_axis.h"

namespace shardwright::internal {

// Whether the node is a Narrow, a Place or a Concat along a dimension that holds samples.
bool slices_along_batch(const Ir& ir, const Node& node, const BatchAxes& inputs);

// For a node that `slices_along_batch`: where its result has the samples, or none if it does not
// treat them alike.
BatchAxis axis_after_slicing(const Op& op, const Attrs& attrs, const Types& types,
                             const BatchAxes& inputs);

// Computes such a node's result by an op that leaves the samples' dimension alone.
Tensor slice_by_sample(const Op& op, const Attrs& attrs, const Tensors& inputs,
                       const BatchAxes& axes, const BatchAxis& result);

}  // namespace shardwright::internal
