// Writes a candidate's choices into the user's graph as marks, so that it is planned as any other.
#pragma once

#include "core/graph/strategy.h"
#include "parallel/search/candidates.h"

namespace shardwright::internal {

// What the search has chosen for one of the user's nodes.
struct AddedMarks {
  int node = 0;
  Strategy in_strategy = {};
  Strategy out_strategy = {};
  int stage = -1;
  bool recompute = false;
};

// Only what propagation would not find. The user's own marks stay.
std::vector<AddedMarks> marks_of(const SearchGraph& search_graph, const Candidate& candidate);

std::shared_ptr<const Ir> with_marks(const Ir& graph, const std::vector<AddedMarks>& marks);

}  // namespace shardwright::internal
