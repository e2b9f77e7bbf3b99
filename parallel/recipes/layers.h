// Finds a model's layers from its structure, for pipeline stages and full recomputation.
#pragma once

#include "core/graph/parallel.h"
#include "parallel/search/search_graph.h"

namespace shardwright::internal {

// A model has one layer for each attention.
ModelSizes sizes_of(const SearchGraph& graph);

struct LayerDivision {
  Division division;              // Only its `unit_of` is set.
  std::vector<int> stage_starts;  // The first unit of each pipeline stage.
};

// A transformer's layer begins where the fewest bytes cross between one attention and the next,
// which is on the residual stream. Each stage gets an equal number of layers, and the earlier ones
// take those left over, since the last also has the head. Any other graph is divided between its
// repeated blocks, or between its matmuls if it has too few, into stages of about equal arithmetic.
// A graph with fewer matmuls than `stages` is a ValueError.
LayerDivision find_layers(const SearchGraph& graph, int stages);

}  // namespace shardwright::internal
