// Finds where the iterations of an unrolled loop meet: in a join, or in a sum.
#pragma once

#include <vector>

#include "core/graph/ir.h"
#include "core/op/traits.h"

namespace shardwright::internal {

// A sum of signed terms and a number. Terms that were computed in the same way form one group, in
// the order in which they were added.
struct Sum {
  struct Group {
    bool is_negative = false;
    std::vector<int> terms;
  };
  std::vector<Group> groups;
  double constant = 0;
};

class LoopEnds {
 public:
  // `pooled` says which values depend on the batch but no longer have its dimension.
  LoopEnds(const Ir& ir, const std::vector<bool>& pooled);

  // The values that a Concat joins, if there are several and all have one type. It sees through
  // the slices and joins that `out[b] = x` and `out = cat([out, x])` make in each iteration, and
  // gives nothing for any of those but the last.
  std::vector<int> joined_by(const Node& node) const;

  // The terms of a chain of additions and subtractions. It gives nothing for any node but the last.
  Sum summed_by(const Node& node) const;

 private:
  bool is_along(const Node& node, Movement movement, int64_t axis) const;
  bool is_addition(const Node& node) const;
  bool is_inside_a_sum(int value) const;

  const Ir& ir_;
  std::vector<std::vector<int>> readers_;
  std::vector<int> recipes_;  // Equal for values that differ only in their samples and constants.
};

}  // namespace shardwright::internal
