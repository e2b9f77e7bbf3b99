// What the passes that rebuild a graph for other samples have in common.
#pragma once

#include <vector>

#include "core/passes/batch/batch_tracing.h"
#include "core/passes/rewriter.h"

namespace shardwright::internal {

// Whether a user gave the node a strategy. That was written for the node as it is, so it must stay.
bool has_strategy(const Node& node);

// Gives the nodes from `first` on the stage and the recompute mark of `original`.
void place_like(const Node& original, Ir& ir, size_t first);

// Decomposes the views and joins that lose the batch, so that a slice is a Narrow however it was
// spelled.
Rewritten decompose_views(const Ir& ir, const BatchTrace& trace);

// The two rewrites as one, without the nodes that `drop_unused` drops. `roots` are values of the
// graph before both.
Rewritten keep_needed(const Rewritten& first, Rewritten second, const std::vector<int>& roots,
                      bool training);

// Dropout in two steps, so that a mask keeps its bits when its tensor is rearranged. The first says
// which elements of `shape` the current origin drops, and the second drops them.
Tensor dropped_elements(const Tensor& like, const Attrs& attrs, const Shape& shape);
Tensor drop(const Tensor& x, const Tensor& dropped, const Attrs& attrs);

}  // namespace shardwright::internal
