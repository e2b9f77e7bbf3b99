// Finds the blocks that a sequence repeats.
#pragma once

#include <vector>

#include "core/base/types.h"

namespace shardwright::internal {

// Within `range`, each item equals the one `period` before it. The last copy may be cut short.
struct Repeat {
  Range range;
  int64_t period = 1;
};

// From the front, each time the longest run of two copies or more. They do not overlap.
std::vector<Repeat> find_repeats(const std::vector<int>& items);

}  // namespace shardwright::internal
