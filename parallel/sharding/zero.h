// ZeRO: shards parameters, their gradients and the optimizer's state across the ranks that would
// otherwise each hold a replica. Levels 1 to 3 are DeepSpeed's stages, and level 3 is PyTorch's
// FSDP. With a group size it is hybrid sharding (HSDP): sharded in a group, replicated across them.
//
// Take a weight of [1024, 512] on four data-parallel ranks. At every level a rank stores and
// updates only [256, 512] of it and of its state. The levels differ in how long the whole tensors
// live:
//
//   level   the weight is all-gathered       its gradient is reduce-scattered
//   1       once a step                      once a step, after gradient accumulation
//   2       once a step                      in each micro-batch
//   3       in each pass and micro-batch     in each micro-batch
//
// This pass only constrains the layouts in which a parameter and its gradient are stored.
// Propagation then shards the optimizer's state, the gradient norm and the update, whatever nodes
// that has, and the partitioner inserts the collectives as it does for any two layouts that differ.
#pragma once

#include "parallel/sharding/propagate.h"

namespace shardwright::internal {

// What a level does. The planner and the search's estimates both decide by these functions.
struct Zero {
  int level = 0;
  int group = 0;  // The most ranks that share one copy, or 0 for all.

  // Of the axes along which a parameter would be replicated, those that shard it. They are the
  // innermost ones. Below level 3, a frozen parameter stays whole.
  AxisList sharding_axes(AxisList replicas, bool trained) const;

  bool scatters_each_micro_batch() const { return level >= 2; }
  bool gathers_in_each_pass() const { return level == 3; }
  // Whether the forward pass gathers a weight just before its use, and not ahead of the loop.
  bool gathers_in_forward_pass(int micro_batches) const {
    return gathers_in_each_pass() || (level > 0 && micro_batches == 1);
  }
};

struct ShardedIr {
  Ir ir;
  Assignment assignment;
};

// A parameter stays as it is if no dimension has a row for each rank, or if the graph itself writes
// to it. At level 3, the views of a sharded weight are flagged for recomputation.
ShardedIr shard_storage(ShardedIr graph, Zero zero);

}  // namespace shardwright::internal
