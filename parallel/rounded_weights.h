// Has the update round each weight to bfloat16, so that the next step need not read it to do so.
#pragma once

#include "parallel/partition.h"

namespace shardwright::internal {

// The cast of a parameter moves to kInit, and its result becomes a kRounded port and one more
// output of the parameter's update. Such copies last for ever, so a stage keeps its casts if its
// memory peaks at the end of the backward pass, when it would otherwise have none.
void keep_rounded_weights(Spread& spread, int stages, int micro_batches);

}  // namespace shardwright::internal
