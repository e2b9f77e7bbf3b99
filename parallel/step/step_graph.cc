#include "parallel/step/step_graph.h"

namespace shardwright::internal {

std::vector<int> StepGraph::result_values() const {
  std::vector<int> values;
  for (const SpmdPort& result : results) values.push_back(result.value);
  return values;
}

std::vector<int> StepGraph::results_and_writes() const {
  std::vector<int> values = result_values();
  for (const Write& write : writes) values.push_back(write.value);
  return values;
}

StepGraph rewritten(StepGraph graph, Rewritten next) {
  for (Write& write : graph.writes) write.value = next.map[write.value];
  for (int& value : graph.user_values) value = value < 0 ? -1 : next.map[value];
  for (SpmdPort& result : graph.results) result.value = next.map[result.value];
  graph.ir = std::move(next.ir);
  return graph;
}

}  // namespace shardwright::internal
