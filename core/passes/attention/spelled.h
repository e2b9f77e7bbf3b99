// Matches attention that is spelled as a matmul, a softmax and a second matmul.
//
// The second matmul's indices become the attention's loops. Its weights are traced back to the
// softmax, and the softmax's input to the first matmul, whose operands are q and k. So it makes no
// difference how the matmuls are written, or what views lie between them.
#pragma once

#include "core/passes/attention/scores.h"

namespace shardwright::internal::masks {

// Gives the one tracer for each size of attention, so that layers share their masks.
class Tracers {
 public:
  explicit Tracers(WorkGraph& graph) : graph_(graph) {}

  WorkGraph& graph() const { return graph_; }
  Tracer& of(Extents extents) {
    extents[kFeature] = 1;
    return tracers_.try_emplace(extents, graph_, extents).first->second;
  }

 private:
  WorkGraph& graph_;
  std::map<Extents, Tracer> tracers_;
};

struct Spelled {
  Extents extents = {};  // Its feature loop is that of q and k.
  int64_t value_size = 0;
  std::array<Strided, 3> operands = {};
  Scores scores = {};
  int product = -1;  // The value that the first matmul gives.
  int dropout = -1;  // A node, if there is one.
  bool zeroes_nan = false;
  std::vector<Loop> result_loops = {};  // In the order of the result's dimensions.
};

// `softmax` and `mix`, the matmul that reads its weights, are nodes.
std::optional<Spelled> match_spelled(int softmax, int mix, Tracers& tracers);

// An attention's result, with its elements in the order of the second matmul's.
Tensor in_spelled_order(const Tensor& y, const Spelled& spelled);

}  // namespace shardwright::internal::masks
