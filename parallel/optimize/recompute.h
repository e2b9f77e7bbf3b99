// Trades memory for time: the backward pass computes flagged values again.
#pragma once

#include "core/passes/rewriter.h"
#include "parallel/sharding/propagate.h"

namespace shardwright::internal {

struct Recomputed {
  Rewritten graph;
  Assignment assignment;
};

// Each flagged node that the backward pass reads on its own stage is copied to just before the
// first such read. A copy has its original's cut and random key, so it gives the same bits. What
// leaves a recomputed layer is kept, so a stack of them is recomputed one layer at a time.
Recomputed add_recomputation(const Ir& ir, const Assignment& assignment);

}  // namespace shardwright::internal
