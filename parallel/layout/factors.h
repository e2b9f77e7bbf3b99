// The algebra of axes and factors: splitting, joining and comparing the shardings of a dimension.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "parallel/layout/layout.h"

namespace shardwright::internal {

// Whether the two lists share no digit, so that both can shard one tensor.
bool independent(const AxisList& a, const AxisList& b);

AxisList joined(AxisList a, const AxisList& b);

// The one spelling of a set of axes.
AxisList as_set(AxisList axes);

// The set `all` without the axes or sub-axes in `part`, if it has them all.
std::optional<AxisList> subtract(AxisList all, const AxisList& part);

// The outermost axes that count `count` blocks, and the rest. It may split a device axis, but not
// the micro-batch axis.
std::optional<std::pair<AxisList, AxisList>> take_prefix(const AxisList& axes, int64_t count);

// The spelling of a sharding with the fewest factors and axes.
DimLayout canonical(const DimLayout& dim);

// The sharding of each of the indices whose product the dimension is. An axis is left out if its
// blocks are not products of blocks of those indices.
std::vector<DimLayout> split_dim(DimLayout dim, const Shape& extents);

// A dimension's sharding by the micro-batch axis alone, and by the device axes alone.
DimLayout micro_batch_part(DimLayout dim);
DimLayout device_part(DimLayout dim);
bool same_micro_batches(const TensorLayout& a, const TensorLayout& b);

// Shards each micro-batch's part of `by_micro_batch` further, by the device axes of `sharding`.
DimLayout overlay(const DimLayout& by_micro_batch, const DimLayout& sharding);

// If each block of `fine` lies within the same holder's block of `coarse`, the axes that it adds.
std::optional<AxisList> added_axes(const DimLayout& coarse, const DimLayout& fine);

// `layout` with `axes` added to one dimension, if one has a row for each rank.
std::optional<TensorLayout> shard_further(TensorLayout layout, const AxisList& axes);

bool is_even(const Factor& factor);

// The number of elements of which each of `count` shards of a dimension should have a multiple. It
// is 8 for large shards that cannot be equal, so that their rows stay aligned to 16 bytes: 14336 in
// 6 gives 2392 or 2384, and not 2390 or 2389. Otherwise it is 1.
int64_t shard_grain(int64_t size, int64_t count);

// Whether every shard of the dimension is one range, because no factor but the first is sharded.
bool is_one_range(const DimLayout& dim);

}  // namespace shardwright::internal
