// Finds the values that cost less to compute again than to keep for the backward pass.
#pragma once

#include "parallel/sharding/propagate.h"

namespace shardwright::internal {

// Flags for recomputation the few pointwise nodes that lead to such a value from values that are
// kept anyway, as a gated activation's first factor does. The value is large, only generated
// kernels read it, and no transfer is repeated, so both passes then move less.
void flag_rematerialized(Ir& ir, const Assignment& assignment);

}  // namespace shardwright::internal
