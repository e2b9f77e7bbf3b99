// Moves a slice of a large head's rows from after the head to before it:
//
//     logits = (x @ w).float()[:, :-1]    becomes    logits = (x[:, :-1] @ w).float()
//
// The head then computes only the rows that are used, and its loss reads them row for row, which
// lets them be chunked.
#pragma once

#include <optional>
#include <vector>

#include "core/device/target.h"
#include "core/passes/rewriter.h"

namespace shardwright::internal {

// `ir` is a forward graph, whose values `results` are needed whole. It gives nothing if no slice
// moves. A value that is now computed only in slices is mapped to the first of them.
std::optional<Rewritten> slice_before_heads(const Ir& ir, const std::vector<int>& results,
                                            const HeadChunkLimits& limits);

}  // namespace shardwright::internal
