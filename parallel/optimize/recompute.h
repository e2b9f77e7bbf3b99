// Activation checkpointing: the backward pass computes flagged values again, so that the forward
// pass need not save them.
#pragma once

#include "core/passes/rewriter.h"
#include "parallel/sharding/propagate.h"

namespace shardwright::internal {

// Each flagged node that the backward pass reads on its own stage is copied to just before the
// first such read. A copy has its original's sharding and random key, so it gives the same bits.
// What leaves a recomputed layer is saved, so a stack of them is recomputed one layer at a time.
RewrittenWithShardings add_recomputation(const Ir& ir, const Assignment& assignment);

}  // namespace shardwright::internal
