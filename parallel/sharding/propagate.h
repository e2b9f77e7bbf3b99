// Propagation: from the marks and the batch dimensions to a cut for every node.
#pragma once

#include <vector>

#include "parallel/layout/node_sharding.h"

namespace shardwright::internal {

enum class Reason : uint8_t { kReplicated, kMarked, kBatchParallel, kFollowsInputs, kFollowsUsers };

// What ZeRO has made of a node's result.
struct ZeroShard {
  enum class Of : uint8_t { kNothing, kWeight, kGradient };

  Of of = Of::kNothing;
  AxisList axes = {};  // Those that it has added to a gradient's cut.
};

// How a node's results differ between micro-batches. Only parallel/predication/predication.h sets
// the last two.
enum class InLoop : uint8_t {
  kByLayout,    // As their layouts say.
  kOwnRows,     // They differ, though their layouts have no time.
  kPartialSum,  // They are partial over time, though no index is cut in time.
};

struct Assigned {
  std::shared_ptr<const Rule> rule;
  NodeSharding sharding;
  Reason reason = Reason::kReplicated;
  // Whether no output has a second reader, so that a partial sum may pass on. It is settled before
  // recomputation moves readers, because a copy must round as its original did.
  bool read_once = false;
  ZeroShard shard = {};
  InLoop in_loop = InLoop::kByLayout;
};

// For each node.
using Assignment = std::vector<Assigned>;

// Cuts time first, from the inputs' batch dimensions, and then across ranks within it. Any
// assignment computes the same thing; this one tries to move the least data. `ir` has no composite.
Assignment propagate_shardings(const Ir& ir, const std::vector<NodeSharding>& constraints,
                               int stage_ranks, int micro_batches);

// Its two halves, for a pass that works between them.
Assignment propagate_micro_batches(const Ir& ir, int micro_batches);
Assignment propagate_ranks(const Ir& ir, const Assignment& by_micro_batch,
                           const std::vector<NodeSharding>& constraints, int stage_ranks);

}  // namespace shardwright::internal
