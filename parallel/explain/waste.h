// Finds the ranks and micro-batches that a plan has no work of their own for.
#pragma once

#include <string>
#include <vector>

#include "parallel/sharding/propagate.h"

namespace shardwright::internal {

// A warning for each of three kinds of waste that affects nine tenths or more of a stage's forward
// work: ranks whose shards are empty, ranks that compute what others do, and micro-batches that
// divide nothing. Stage s of `ir` runs on pipeline rank s % `pipeline_ranks`.
std::vector<std::string> describe_waste(const Ir& ir, const Assignment& assignment,
                                        int pipeline_ranks, int stage_ranks, int micro_batches);

}  // namespace shardwright::internal
