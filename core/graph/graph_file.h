// A graph with its marks and its given first values, as one versioned file.
#pragma once

#include <filesystem>
#include <vector>

#include "core/graph/graph.h"

namespace shardwright {

// Replaces the file atomically. `outputs` come back as Graph::outputs; the first is the loss that
// the command trains. By default they are Graph::outputs as it is now.
void save(const Graph& graph, const std::filesystem::path& path,
          const std::vector<Tensor>& outputs = {});

// A file that is truncated, foreign, damaged or from a later release is a ValueError.
Graph load(const std::filesystem::path& path);

}  // namespace shardwright
