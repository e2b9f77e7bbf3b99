// Applies a node to a subset of the samples that it was written for.
#pragma once

#include <optional>

#include "core/passes/batch/batch_axis.h"

namespace shardwright::internal {

// Where each input has the samples that the node's output `output` has at `axis`. It gives nothing
// unless each sample's result follows from that sample alone, and not from its place in the batch.
std::optional<BatchAxes> sample_axes_of_inputs(const Ir& ir, const Node& node, int output,
                                               const BatchAxis& axis);

// `shape` with `count` samples at `axis`.
Shape with_sample_count(Shape shape, const BatchAxis& axis, int64_t count);

// The node's attributes for a result of another shape.
Attrs attrs_for_result(const Node& node, const Shape& result);

}  // namespace shardwright::internal
