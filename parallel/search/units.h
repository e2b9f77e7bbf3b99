// Divides a search graph into units: the runs of nodes between the places where a stage may end.
#pragma once

#include "parallel/search/repeats.h"
#include "parallel/search/search_graph.h"

namespace shardwright::internal {

// Fills in both divisions. `repeats` are ranges of nodes.
void divide(SearchGraph& search_graph, const std::vector<Repeat>& repeats);

}  // namespace shardwright::internal
