// Whether an op that is linear in arithmetic is also linear in the numbers of a machine.
#pragma once

#include <span>

#include "core/graph/ir.h"

namespace shardwright::internal {

// Whether applying `node` to each term of a sum, and adding the results, gives what applying it to
// the sum does, within rounding and whatever is fed. `slots` is one of its op's linear groups.
//
// (4 + -2) / 0 is infinite but 4 / 0 + -2 / 0 is NaN, and a factor that is infinite or huge does
// the same. So a factor must be known to be moderate, and a divisor to be well away from 0, as a
// constant or `maximum(count, 1)` is. Integers wrap, so their sums must keep their type.
bool distributes_over_sums(const Ir& ir, const Node& node, std::span<const int> slots);

}  // namespace shardwright::internal
