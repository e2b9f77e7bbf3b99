// What one of the user's nodes costs, found by differentiating and opening it alone.
#pragma once

#include "core/op/rule.h"
#include "parallel/cost/timing.h"
#include "parallel/plan.h"

namespace shardwright::internal {

// One pass of the whole, uncut node, leaving out the traffic of its own operands.
struct PassWork {
  std::vector<MatmulShape> matmuls;
  double attention_flops = 0;
  double bytes = 0;
  double operations = 0;
  int launches = 0;
};

// What cutting one index of a composite makes its parts exchange in the forward pass.
struct InnerTraffic {
  int collectives = 0;
  double bytes = 0;
};

struct OpProfile {
  Rule rule;
  PassWork forward;
  PassWork backward;
  double keys = 0;  // Of its attention.
  // Whether the backward pass reads each.
  std::vector<bool> saves_input;
  std::vector<bool> saves_output;
  double saved_bytes = 0;           // What else it reads of the forward pass.
  double scratch_bytes = 0;         // What is written and read again within a pass.
  std::vector<InnerTraffic> inner;  // For each index.
};

// The indices of a product's rule, by their part in it.
struct MatmulIndices {
  std::vector<int> batch, m, n, k;
};
MatmulIndices matmul_indices(const Rule& rule);

bool has_index(const Rule::Dims& dims, int index);

// `wanted` says which inputs need a gradient.
OpProfile profile_op(const Ir& ir, const Node& node, const std::vector<bool>& wanted,
                     const PlanOptions& options);

}  // namespace shardwright::internal
