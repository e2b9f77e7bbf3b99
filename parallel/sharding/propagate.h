// Sharding propagation, as in GSPMD and Shardy: from the marks and the inputs' batch dimensions to
// a sharding for every node.
//
// Each node's rule says which dimensions of its operands are the same index. A sweep forwards
// offers each node the shardings of its inputs, and a sweep backwards those that its readers want,
// until nothing changes. With one mark, on two ranks:
//
//     h = x[8, 4] @ w1[4, 6]     marked to shard the 6
//     a = tanh(h)                follows its input: [8, 6/2]
//     y = a @ w2[6, 4]           follows its input, so it shards the summed 6: a partial sum
//     w2                         follows its reader: [6/2, 4]
//
// Any shardings compute the same result, since the partitioner moves data wherever two disagree.
// Propagation only tries to make that rare. Micro-batches are one more axis, which is propagated
// first.
#pragma once

#include <vector>

#include "core/passes/rewriter.h"
#include "parallel/layout/node_sharding.h"

namespace shardwright::internal {

enum class Reason : uint8_t { kReplicated, kMarked, kBatchParallel, kFollowsInputs, kFollowsUsers };

// What ZeRO has made of a node's result.
struct ZeroShard {
  enum class Of : uint8_t { kNothing, kWeight, kGradient };

  Of of = Of::kNothing;
  AxisList axes = {};  // Those that ZeRO has added to a gradient's sharding.
};

// How a node's results differ between micro-batches. Only parallel/predication/predication.h sets
// the last two.
enum class InLoop : uint8_t {
  kByLayout,    // As their layouts say.
  kOwnRows,     // They differ, though their layouts have no micro-batch axis.
  kPartialSum,  // They are terms of a sum over micro-batches, though no index says so.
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

// The sharding of each node.
using Assignment = std::vector<Assigned>;

// The result of a pass that adds or drops nodes after propagation.
struct RewrittenWithShardings {
  Rewritten graph;
  Assignment assignment;
};

// Shards into micro-batches first, from the inputs' batch dimensions, and then across ranks within
// each micro-batch. `ir` has no composite.
Assignment propagate_shardings(const Ir& ir, const std::vector<NodeSharding>& constraints,
                               int stage_ranks, int micro_batches);

// The two halves of `propagate_shardings`, for a pass that works between them.
Assignment propagate_micro_batches(const Ir& ir, int micro_batches);
Assignment propagate_ranks(const Ir& ir, const Assignment& by_micro_batch,
                           const std::vector<NodeSharding>& constraints, int stage_ranks);

// Forgets the shardings of `nodes`, and propagates to them again from the others, which stay as
// they are. The nodes come after the backward pass, and are in order.
Assignment propagate_again(const Ir& ir, Assignment assignment, const std::vector<int>& nodes);

}  // namespace shardwright::internal
