// Rematerialisation: finds the activations that cost less to compute again in the backward pass
// than to save for it. This is activation checkpointing that nobody asked for, as in the min-cut
// partitioner of PyTorch's compiler, but by a greedy rule.
//
// In SwiGLU, y = silu(gate) * up. The backward pass reads `gate`, `up` and `silu(gate)`. The last
// is pointwise in `gate`, which is saved anyway, so computing it again inside the gradient's kernel
// spares one write, one read and its memory.
//
// A value is rematerialised if it is large, if only generated kernels read it, and if a few
// pointwise nodes lead to it from values that are saved anyway. No transfer is ever repeated.
//
// So is the input of a depthwise convolution, though that costs one more pass over it. Such inputs
// are the widest activations of a MobileNet, and a third of all that it would save.
#pragma once

#include "parallel/sharding/propagate.h"

namespace shardwright::internal {

// Whether a forward node is a generated kernel with no reduction and no random numbers, and no mark
// forbids computing it again.
bool can_rematerialize(const Node& node);

// What the rule needs to know of one value.
struct ActivationUse {
  int root = 0;               // The value that it is a view or a widening of, or else itself.
  bool saved = false;         // The backward pass reads it.
  bool materialized = false;  // It is written to memory in any case, as for a library call.
  // The primitive nodes that compute it, if `can_rematerialize` holds for all of them, or else 0.
  int pointwise_nodes = 0;
  bool feeds_depthwise = false;  // Only the planner sets it, so the search overestimates.
};

// The rule itself, which the planner applies to its primitive nodes and the search to the user's.
// Given the use of each value, it says for each node whether that is computed again, whether by
// this rule or by a mark.
std::vector<bool> choose_rematerialized(const Ir& ir, std::vector<ActivationUse> uses);

// Sets `recompute` on the nodes that the rule chooses.
Ir flag_rematerialized(Ir ir, const Assignment& assignment);

}  // namespace shardwright::internal
