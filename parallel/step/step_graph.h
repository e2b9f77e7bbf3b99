// The value that the planner's first passes hand on: one step, as a graph for one device.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/passes/simplify.h"
#include "parallel/plan/feeds.h"
#include "parallel/spmd/partition.h"

namespace shardwright::internal {

// A pass takes one by value, and may reuse its nodes for the one that it returns.
struct StepGraph {
  std::shared_ptr<Ir> ir;
  std::vector<SpmdPort> results;  // The values that are read after a step.
  std::vector<Write> writes;      // The new values of buffers, until `add_training` stores them.
  std::vector<int> user_values;   // For each value of the user's graph, the present one, or -1.
  std::vector<bool> folded;       // For each of the user's nodes, whether `simplify` removed it.

  std::vector<NodeSharding> constraints = {};  // From `constrain` on; see Node::constraint.
  Assignment shardings = {};                   // From `propagate` on, one for each node.

  // What the passes have found for the printed plan, and for the checks of feeds.
  std::map<std::string, std::string> expansions = {};
  std::vector<IdRange> offset_ranges = {};
  std::vector<std::string> notes = {};
  std::vector<std::string> warnings = {};
  bool is_remedied = false;  // Whether a `Remedy` has changed the graph.

  std::vector<int> result_values() const;
  std::vector<int> results_and_writes() const;
};

// `graph` with the nodes of `next`, and all its numbers of values mapped to match.
StepGraph rewritten(StepGraph graph, Rewritten next);

}  // namespace shardwright::internal
