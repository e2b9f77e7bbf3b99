// The memory that a plan makes a GPU hold outside its arena: CUDA graphs, and NCCL's buffers.
#pragma once

#include "parallel/cost/cluster.h"
#include "parallel/plan/stretches.h"

namespace shardwright::internal {

struct Overhead {
  GraphCount graphs;
  int64_t graph_bytes = 0;
  int64_t nccl_bytes = 0;

  int64_t bytes() const { return graph_bytes + nccl_bytes; }
};

// The overhead of the rank that has most. A plan for CPUs has none.
Overhead overhead_of(const PlanData& plan, const Cluster& cluster);

}  // namespace shardwright::internal
