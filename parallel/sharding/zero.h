// ZeRO's layout: parameters, their gradients and the optimizer's state, cut across the ranks that
// would otherwise hold the same. The partitioner then gives them their lifetimes.
#pragma once

#include "parallel/sharding/propagate.h"

namespace shardwright::internal {

// Of `axes`, the innermost that count at most `group` ranks; all if that is 0.
AxisList nearest_axes(AxisList axes, int group);

// `group` is the most ranks that share one copy, or 0 for all. Below level 3, only parameters that
// are trained are cut. A parameter stays as it is if no dimension has a row for each rank, or if
// the graph itself writes to it.
void shard_storage(Ir& ir, Assignment& assignment, int level, int group);

}  // namespace shardwright::internal
