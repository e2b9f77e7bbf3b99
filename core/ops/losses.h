// What the planner may know of the parts of a loss.
#pragma once

namespace shardwright::internal {

// An attribute of the one part of a loss that finds the rows whose target is `ignore_index`. Its
// result is bools [rows..., 1]. Where it is true, neither the loss nor its gradient depends on that
// row of the scores.
inline constexpr const char* kIgnoredRowsAttr = "ignored_rows";

}  // namespace shardwright::internal
