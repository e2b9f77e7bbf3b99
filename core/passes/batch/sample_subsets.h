// Batch-parallel work on some of a batch's samples, as in x[:3], x[order] or h[arange(B) * T + i].
//
// No layout of a batch is also a layout of such a selection. So a selection from the inputs counts
// as a batch of its own, and one from the activations is moved up to the inputs: f(x)[:3] becomes
// f(x[:3]), as a database pushes a filter down to its tables.
#pragma once

#include <optional>
#include <vector>

#include "core/passes/batch/batch_tracing.h"
#include "core/passes/rewriter.h"

namespace shardwright::internal {

// Puts a node that `starts_batch` after each selection or join of rows that depend on no parameter.
// It gives nothing if the graph has none.
std::optional<Rewritten> start_batches(const Ir& ir, const BatchTrace& trace);

// Moves selections of rows that depend on a parameter up to the inputs. If the whole batch is
// needed too, the chosen samples are computed twice. It gives nothing if it moved none, and keeps
// what `drop_unused` does.
std::optional<Rewritten> push_up_selections(const Ir& ir, const BatchTrace& before,
                                            const Constants& constants,
                                            const std::vector<int>& roots, bool training);

}  // namespace shardwright::internal
