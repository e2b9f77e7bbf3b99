// The schedule templates, and the choice between them.
#pragma once

#include <optional>
#include <string>

#include "kernels/schedule/access_analysis.h"
#include "kernels/schedule/schedule.h"

namespace shardwright::internal::codegen {

enum class Template : uint8_t {
  kPointwise,     // No reductions. All the indices are columns.
  kRow,           // Reductions fold the columns of each row.
  kSplitRow,      // As kRow, but blocks share each of a few long rows.
  kColumn,        // Reductions fold the rows of each column.
  kSplitColumn,   // As kColumn, with blocks sharing the rows.
  kRowAndColumn,  // Both kinds, and reductions of everything, with blocks sharing the rows.
  kGeneric,       // Any body whose stores have the same indices. `rows` are divided among threads.
};

// A body seen as a matrix. Each store and each reduction has all the indices of a side, or none.
struct Pattern {
  Template kind = Template::kGeneric;
  Bits rows = 0;
  Bits columns = 0;
};

// The longest row whose values are cached between passes. Longer ones are read again.
constexpr int64_t kResidentRow = 16384;

// Nothing if the body's stores must first be separated. Without `may_split`, one phase finishes it.
std::optional<Pattern> find_pattern(const AccessAnalysis& analysis, DeviceKind device,
                                    bool may_split);

// "pointwise", "resident row".
std::string describe(const AccessAnalysis& analysis, const Pattern& pattern);

LoopSchedule schedule_for_cpu(const AccessAnalysis& analysis, const Pattern& pattern);
LoopSchedule schedule_for_cuda(const AccessAnalysis& analysis, const Pattern& pattern,
                               PackSize pack);

// Caches, from `loop` inward, each value that one pass over a row computes and a later one uses.
// A load is worth it only where the cache is registers.
void cache_between_passes(LoopSchedule& schedule, const AccessAnalysis& analysis,
                          const Pattern& pattern, int loop, bool cache_loads);

}  // namespace shardwright::internal::codegen
