// Has the update round each weight to bfloat16, so that the next step need not read it to do so.
#pragma once

#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// The cast of a parameter moves to kInit, and its result becomes a kWeightCache port and one more
// output of the parameter's update. Such a copy lasts for ever, so the cast stays where it is
// unless the copy would be in memory at its stage's peak anyway.
void cache_bf16_weights(SpmdGraph& spmd, int stages, int micro_batches);

}  // namespace shardwright::internal
