// The first pass over a user's graph, and the writes that it finds.
#pragma once

#include <string>
#include <vector>

#include "core/passes/rewriter.h"

namespace shardwright::internal {

// What a parameter or a buffer holds once the graph has run.
struct Write {
  std::string variable;
  int value = 0;
};

struct Simplified {
  Rewritten graph;
  std::vector<int> outputs;  // An output that is a variable is its last value.
  std::vector<Write> writes;
  std::vector<bool> folded;  // For each old node, whether another value has taken its place.
};

// Makes a user's graph a pure function, and keeps what `outputs` need.
//   - A node that reads a variable gets the value that the last assignment before it gave.
//   - A node that check_elim answers for is folded. If it is marked, an Identity keeps its marks.
//   - When `training`, every variable and every assignment stays. Otherwise there are no writes,
//     and ops that act only in training are folded.
Simplified simplify(const Ir& ir, const std::vector<int>& outputs, bool training);

// Keeps what `roots` depend on. When `training`, every variable and every update stays too.
Rewritten drop_unused(Ir ir, const std::vector<int>& roots, bool training);

// Stores each of `writes` in the update phase, before the optimizer changes that variable, unless
// `grad_norm` is not finite.
Rewritten add_stores(const Ir& ir, const std::vector<Write>& writes, int grad_norm);

}  // namespace shardwright::internal
