// Loop rerolling: a Python loop over the samples of a batch becomes ops on the whole batch.
//
// Tracing `stack([h[b, i[b]].tanh() for b in range(B)])` gives B copies of the loop's body, each of
// which slices one row. No layout shards that. This pass starts where the copies meet, in a join or
// a sum, and walks back through all of them at once. While they agree it applies their op once, by
// vmap. The B slices of `h` become `h` itself, and values that have nothing in common are stacked.
#pragma once

#include <optional>
#include <vector>

#include "core/passes/batch/batch_tracing.h"
#include "core/passes/rewriter.h"

namespace shardwright::internal {

// Gives the rerolled graph if samples meet in fewer places there, and otherwise nothing. Nodes that
// `roots` do not need are dropped, as by `drop_unused`.
std::optional<Rewritten> reroll_sample_loops(const Ir& ir, const BatchTrace& before,
                                             const Constants& constants,
                                             const std::vector<int>& roots, bool training);

}  // namespace shardwright::internal
