// Random graphs with random marks, for the property test.
#pragma once

#include <cstdint>
#include <vector>

#include "core/graph/graph.h"
#include "parallel/plan.h"

namespace shardwright::testing {

struct RandomCase {
  Graph graph;
  std::vector<Tensor> outputs;  // The loss, and some other tensors.
  Arrays feeds;
  PlanOptions options;
};

// Every mark in it is valid. Its micro-batches may not be, as ops can mix samples.
RandomCase random_case(uint64_t seed, bool marked = true);

}  // namespace shardwright::testing
