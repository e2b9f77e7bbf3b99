// The moves that take a tensor from one layout to another within a stage.
#pragma once

#include <vector>

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

struct Move {
  TransferKind kind = TransferKind::kSend;
  TensorLayout to;
  AxisList group;
};

// It slices, resolves partial sums, and then exchanges or gathers, which keeps the data smallest.
// `to` is partial as `from` is, or not at all, and neither is partial over micro-batches. If both
// are sharded into micro-batches, they are so in the same way.
std::vector<Move> reshard(const TensorLayout& from, const TensorLayout& to);

// The axes on which the ranks that hold a rank's part of `to` may differ from it.
AxisList exchange_group(const TensorLayout& from, const TensorLayout& to);

}  // namespace shardwright::internal
