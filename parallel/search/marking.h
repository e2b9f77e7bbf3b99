// Writes a recipe's or a candidate's choices into a copy of the user's graph as marks, so that it
// is planned as any other.
#pragma once

#include "core/graph/strategy.h"
#include "parallel/search/costs.h"

namespace shardwright::internal {

struct MarkChoices {
  const ShardingCandidate* shardings = nullptr;  // Null to add no strategy.
  const Division* division = nullptr;
  std::vector<int> stage_starts;  // The first of the division's units in each stage.
  Recompute recompute = Recompute::kNone;
};

// What has been chosen for one of the user's nodes.
struct AddedMarks {
  int node = 0;
  Strategy in_strategy = {};
  Strategy out_strategy = {};
  Strategy attention_strategy = {};  // See Marks::attention_strategy.
  int stage = -1;
  bool recompute = false;
};

// Returns only the marks that propagation would not find by itself. The user's own marks stay.
std::vector<AddedMarks> marks_of(const SearchGraph& graph, const MarkChoices& choices);

std::shared_ptr<const Ir> with_marks(const Ir& graph, const std::vector<AddedMarks>& marks);

}  // namespace shardwright::internal
