#include "parallel/plan/batch_sizes.h"

#include <algorithm>
#include <limits>

#include "parallel/plan/feeds.h"

namespace shardwright::internal {

int64_t batch_dim_of(const Ir& graph, const std::string& name) {
  return attr<int64_t>(graph.producer(graph.sources.at(name)).attrs, "batch_dim");
}

std::pair<int64_t, int64_t> batch_and_seq(const Ir& graph) {
  int first = std::numeric_limits<int>::max();
  int64_t batch = 1;
  int64_t seq = 1;
  for (const auto& [name, value] : graph.sources) {
    if (!is_input(graph, name)) continue;
    const Shape& shape = graph.type(value).shape;
    if (name == "tokens" && shape.size() == 2) seq = shape[1];
    if (const int64_t dim = batch_dim_of(graph, name); dim >= 0 && value < first) {
      first = value;
      batch = std::max<int64_t>(shape[dim], 1);
    }
  }
  return {batch, seq};
}

}  // namespace shardwright::internal
