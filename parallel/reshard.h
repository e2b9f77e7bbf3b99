// The moves that take a tensor from one layout to another within a stage.
#pragma once

#include <vector>

#include "parallel/plan_data.h"

namespace shardwright::internal {

struct Move {
  TransferKind kind = TransferKind::kSend;
  TensorLayout to;
  AxisList group;
};

// Slices, resolves partials, and then exchanges or gathers, which keeps the data smallest. Neither
// layout is partial, unless `from` alone is, across ranks. If both are cut in time, it is alike.
std::vector<Move> reshard(const TensorLayout& from, const TensorLayout& to);

// The axes on which the ranks that hold a rank's part of `to` may differ from it.
AxisList exchange_group(const TensorLayout& from, const TensorLayout& to);

}  // namespace shardwright::internal
