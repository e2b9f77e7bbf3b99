// Finds the blocks that a sequence repeats.
#pragma once

#include <vector>

#include "core/base/types.h"

namespace shardwright::internal {

// Within `range`, each item equals the one `period` before it. The last copy may be incomplete.
struct Repeat {
  Range range;
  int64_t period = 1;
};

// Scans from the front, and each time takes the longest run of two copies or more (a tandem
// repeat). The runs do not overlap. In 1 2 3 2 3 2 4 it finds 2 3 2 3 2, with a period of 2.
std::vector<Repeat> find_repeats(const std::vector<int>& items);

}  // namespace shardwright::internal
