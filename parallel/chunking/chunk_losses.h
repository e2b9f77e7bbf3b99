// Runs a large head, its loss and their gradients on a chunk of rows at a time, so that the logits
// never exist whole. This is the fused linear cross-entropy of Liger Kernel, found from the graph's
// structure, so it serves any loss that reduces the logits row by row.
//
//     logits = x @ w                        wide: [rows, vocabulary]
//     top, total = max(logits), sum(...)    sinks, each followed by an all-reduce if w is sharded
//     dlogits = exp(logits - top) * ...     wide
//     dx = dlogits @ w';  dw = x' @ dlogits    sinks
//
// The nodes that read or write a wide value (logits.h), and the small nodes between them, become
// one loop over chunks (row_loop.h). It runs in the backward task, and computes nothing twice.
//
// In DPO a row's gradient depends on a sum over all the rows of its sequence, so no one loop can do
// both passes. Then the forward sinks get one loop, and the backward sinks another, which computes
// each chunk's logits again.
#pragma once

#include <vector>

#include "core/device/target.h"
#include "kernels/slow_node.h"
#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// A head that is large enough to chunk, but whose logits must stay whole, is added to `slow_nodes`.
SpmdGraph chunk_losses(SpmdGraph spmd, const HeadChunkLimits& limits,
                       std::vector<SlowNode>& slow_nodes);

}  // namespace shardwright::internal
