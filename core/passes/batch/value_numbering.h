// Value numbering: finds the values that are computed in the same way from the same values.
#pragma once

#include <vector>

#include "core/graph/ir.h"

namespace shardwright::internal {

// For each value, the first such one. Random draws, assignments and nodes with a strategy equal no
// other, and neither do nodes on different stages.
std::vector<int> first_equals(const Ir& ir);

}  // namespace shardwright::internal
