// Minimises a sum of costs, each over a few variables, by min-sum variable elimination (also called
// bucket elimination, or nonserial dynamic programming). On a chain it is the Viterbi algorithm.
//
// To minimise f(a, b) + g(b, c), replace f by the table h(b) = min over a of f(a, b), and note the
// best a for each b. Then do the same for b in h(b) + g(b, c), and pick the best c. The notes, read
// backwards, give b and then a. A residual connection only adds one variable to each table.
#pragma once

#include <vector>

namespace shardwright::internal {

// A cost for each setting of its variables, which ascend. The last varies fastest.
struct CostTable {
  std::vector<int> variables;
  std::vector<double> costs;
};

struct Minimum {
  std::vector<int> choices;
  bool exact = true;
};

// Eliminates the variable with the smallest table first. That is exact unless the variables are so
// entangled that a table would pass `most_entries`; then one is fixed at its likeliest value. Of
// equal choices the first wins. `sizes` says how many values each variable has.
Minimum minimise(const std::vector<int>& sizes, std::vector<CostTable> tables,
                 double most_entries = 1 << 16);

}  // namespace shardwright::internal
