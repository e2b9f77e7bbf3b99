// Gradient bucketing, as in DDP: joins the collectives of gradients and weights, so that many small
// ones cost a GPU one launch.
#pragma once

#include "parallel/pipeline/tasks.h"

namespace shardwright::internal {

// Sets `joins_next`, and puts the members of each bucket side by side. They are collectives whose
// results their task does not read, or in the epilogue whose inputs are there before it begins.
// Every rank of a stage gets the same buckets, whatever the size of its own shards.
TaskedGraph fill_buckets(TaskedGraph graph);

bool joins_next(const PlanData& plan, const Call& call);

// A task's calls with each bucket in one piece again, which fusion need not have left it.
std::vector<int> with_whole_buckets(const PlanData& plan, const Program& program, Phase phase,
                                    const std::vector<int>& calls);

}  // namespace shardwright::internal
