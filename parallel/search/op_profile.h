// What one of the user's nodes costs, found by differentiating and decomposing it alone.
#pragma once

#include "core/op/rule.h"
#include "parallel/cost/timing.h"
#include "parallel/plan.h"

namespace shardwright::internal {

// One pass of the whole, unsharded node, leaving out the traffic of its own operands.
struct PassWork {
  std::vector<MatmulShape> matmuls;
  double attention_flops = 0;
  double bytes = 0;
  double operations = 0;
  int launches = 0;
};

// What sharding one index of a composite makes its parts exchange in the forward pass.
struct InnerTraffic {
  int collectives = 0;
  double bytes = 0;
};

struct OpProfile {
  // Whether the node spells attention, and a shard of this index would only be gathered for that.
  bool is_gathered_for_attention(int index) const {
    return keys > 0 && inner[index].collectives > 0;
  }

  Rule rule;
  PassWork forward;
  PassWork backward;
  double keys = 0;  // The most keys that a query sees, if it is attention.
  // Whether the backward pass reads each input, and each output.
  std::vector<bool> saves_input;
  std::vector<bool> saves_output;
  double saved_bytes = 0;           // What else is saved for the backward pass.
  double scratch_bytes = 0;         // What is written and read again within a pass.
  std::vector<InnerTraffic> inner;  // For each index.
  // Its primitive forward nodes, if all of them can be rematerialised, or else 0.
  int pointwise_nodes = 0;
};

// The indices of a matmul's rule, by their role in it.
struct MatmulIndices {
  std::vector<int> batch, m, n, k;
};
MatmulIndices matmul_indices(const Rule& rule);

bool has_index(const Rule::Dims& dims, int index);

// `wanted` says which inputs need a gradient.
OpProfile profile_op(const Ir& ir, const Node& node, const std::vector<bool>& wanted,
                     const PlanOptions& options);

}  // namespace shardwright::internal
