// Gathers and scatters along the batch in which each sample names only its own rows, such as
// h[arange(B), i]. Each becomes a batched gather or scatter, whose samples can be sharded.
#pragma once

#include <optional>

#include "core/passes/batch/index_bounds.h"

namespace shardwright::internal {

struct SampleLookup {
  BatchAxes inputs;  // The table's, the ids', and the source's of a scatter.
  BatchAxis output;
  // If the ids are each sample's first row plus an input, as in arange(B) * T + i, the samples are
  // independent only while that input's elements are `allowed`. This is then its name.
  std::string offsets = {};
  Range allowed = {};
};

// Whether the node is a gather or a scatter whose ids run along the samples of its table, or a
// scatter of samples into a table that has none yet.
bool looks_up_along_batch(const Ir& ir, const Node& node, const BatchAxes& inputs);

// Matches a node that `looks_up_along_batch`. It gives nothing if a sample may name another's rows.
std::optional<SampleLookup> match_sample_lookup(const Ir& ir, const Constants& constants,
                                                const Node& node, const BatchAxes& inputs);

// Computes a matched node's result by a batched gather or scatter.
Tensor look_up_by_sample(const Op& op, const Attrs& attrs, const Tensors& inputs,
                         const BatchAxes& axes);

// Whether the op is a gather or a scatter whose first input is its table.
bool is_lookup(const Op& op);

}  // namespace shardwright::internal
