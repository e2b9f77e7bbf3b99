// Every layout of a job that the search considers, each with an estimate.
#pragma once

#include "parallel/search/estimate.h"

namespace shardwright::internal {

struct Candidate {
  std::shared_ptr<const ShardingCandidate> shardings;
  // Every choice is set, but dp, tp, cp, ep and sp only on a mesh that they describe.
  Degrees degrees;
  Pipeline pipeline;
  const Division* division = nullptr;
  Estimate estimate;
  bool follows_marks = false;  // It adds no strategy to the user's.
  int family = 0;              // Shared by those with one mesh and one number of pipeline ranks.
};

struct Candidates {
  // The quickest first. Those that are far behind in both time and memory are left out.
  std::vector<Candidate> list;
  int64_t considered = 0;
  bool exact = true;  // Whether every choice of shardings was the best by estimate.
};

// `limit` is the largest arena, or 0. A `thorough` search lists every sharding of a small graph.
// The list is empty if the marks and what is fixed leave nothing.
Candidates list_candidates(const SearchGraph& graph, const PlanOptions& options,
                           const Degrees& fixed, const Cluster& cluster, int64_t limit,
                           bool thorough);

}  // namespace shardwright::internal
