// Recognises a number that counts up by one from lane to lane of a vector loop.
#pragma once

#include <optional>
#include <set>

#include "core/expr/term_pool.h"

namespace shardwright::internal::codegen {

struct LaneRun {
  int first = 0;          // The term for lane 0's number.
  int64_t alignment = 1;  // A power of two that divides it.
};

// Whether the int64 term `number` is `lane` plus something that depends on none of `varying`, which
// are the terms that differ between lanes.
//
// An element's place in its whole tensor is such as (i + start) * 768 + j. A shard's start is a
// launch argument of unknown size, so the pool has left that sum as it was written. It is
// multiplied out here, which is exact even if it wraps around.
std::optional<LaneRun> find_lane_run(TermPool& pool, int number, int lane,
                                     const std::set<int>& varying);

}  // namespace shardwright::internal::codegen
