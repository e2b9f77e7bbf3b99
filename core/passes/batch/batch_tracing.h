// Follows the samples of a batch from a graph's inputs through its nodes.
#pragma once

#include <map>
#include <optional>

#include "core/passes/batch/sample_lookups.h"

namespace shardwright::internal {

// A node that keeps the samples apart, though its own sharding rule does not show it.
struct SampleWise {
  BatchAxes inputs;
  BatchAxes outputs;
  std::optional<SampleLookup> lookup = std::nullopt;
};

struct BatchTrace {
  std::map<int, SampleWise> nodes;
  // The Input nodes whose rows are independent only in groups, and the factor that numbers those.
  // If a loss compares rows i and B + i of an input, that is 2 x B x 1.
  std::map<int, BatchAxis> grouped_inputs;
  int meetings = 0;  // The number of places where samples meet.
  // For each value, where its samples are, and whether it depends on samples but has none.
  BatchAxes axes = {};
  std::vector<bool> pooled = {};
};

BatchTrace trace_batch(const Ir& ir, const Constants& constants);

// The sample-wise nodes among the parts of a composite, whose inputs have their samples at
// `inputs`.
std::map<int, SampleWise> trace_parts(const Ir& parts, const BatchAxes& inputs);

}  // namespace shardwright::internal
