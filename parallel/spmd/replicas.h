// Finds the values whose replicas may hold different bits.
//
// Ranks that repeat a computation need not agree on its result. BLAS and the C library choose their
// code by the processor, and a GPU's libraries by timing. That does no harm to an activation, but a
// weight's replicas would drift apart for good. So the partitioner asks about everything that an
// update reads, and has the first replica broadcast whatever is in doubt.
//
// This is a forward data-flow analysis, like the replication analysis of XLA's SPMD programs. Under
// data parallelism a gradient comes from an all-reduce, which gives every rank the same bits, and
// nothing is in doubt. Under tensor parallelism every rank computes the gradient of a norm's gain
// for itself, which is in doubt along the tensor-parallel axis.
#pragma once

#include <vector>

#include "parallel/spmd/partition.h"

namespace shardwright::internal {

class ReplicaAnalysis {
 public:
  // `spmd` outlives the analysis, and may grow between questions.
  ReplicaAnalysis(const SpmdGraph& spmd, int stage_ranks)
      : spmd_(spmd), stage_ranks_(stage_ranks) {}

  // The axes along which ranks that hold the same shard of `value` may hold different bits.
  AxisList divergent_axes(int value);

  // Records that `value`, the result of a broadcast, has the same bits on all its replicas.
  void note_identical(int value);

 private:
  // Among which of a value's replicas the bits are certain to be the same.
  struct Agreement {
    bool everywhere = true;
    AxisList along = {};  // Otherwise, among the ranks that differ only on these axes.
  };

  void catch_up();
  Agreement after_compute(const SpmdNode& node) const;
  Agreement after_transfer(const SpmdNode& node) const;
  AxisList divergent_axes(const Agreement& agreement, const TensorLayout& layout) const;

  const SpmdGraph& spmd_;
  int stage_ranks_;
  size_t nodes_seen_ = 0;
  bool has_uneven_shards_ = false;
  std::vector<Agreement> values_;
};

}  // namespace shardwright::internal
