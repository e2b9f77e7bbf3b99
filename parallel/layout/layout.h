// Where a tensor lies: which rank of a stage holds which elements, in which micro-batch.
#pragma once

#include <absl/container/inlined_vector.h>

#include <compare>
#include <optional>
#include <string>
#include <vector>

#include "core/base/types.h"

namespace shardwright::internal {

// One digit of a rank's number within its stage: (rank / stride) % size. Any device matrix and any
// sub-axis of one is a set of these. Stride 0 is the micro-batch axis, whose digit is the
// micro-batch's number.
struct Axis {
  int64_t size = 1;
  int64_t stride = 1;

  bool is_micro_batch() const { return stride == 0; }
  bool operator==(const Axis&) const = default;
};

// Most lists of axes and of factors have one item at most, and the planner copies millions of them.
using AxisList = absl::InlinedVector<Axis, 1>;

// One digit of a dimension's index, sharded into as many blocks as its axes count, outermost first.
// Block i of k starts at ceil(i * size / k).
struct Factor {
  int64_t size = 1;
  AxisList axes;

  bool operator==(const Factor&) const = default;
};

// A dimension as a product of factors, outermost first.
using DimLayout = absl::InlinedVector<Factor, 1>;

// A shard holds its elements densely, in the order that they have in the whole tensor.
struct TensorLayout {
  std::vector<DimLayout> dims;
  // The axes over which shards must still be combined to give the value.
  AxisList partial;
  Combiner combiner = Combiner::kSum;

  bool operator==(const TensorLayout&) const = default;
};

// Who holds a shard.
struct Holder {
  int64_t rank = 0;  // Within its stage.
  int64_t micro_batch = 0;
};

int64_t block_count(const AxisList& axes);
Range block_of(const Factor& factor, Holder holder);

TensorLayout whole_layout(const Shape& shape);
Shape global_shape(const TensorLayout& layout);
int64_t local_extent(const DimLayout& dim, Holder holder);
Shape local_shape(const TensorLayout& layout, Holder holder);

// The indices of a dimension that a holder has, ascending.
std::vector<Range> local_ranges(const DimLayout& dim, Holder holder);

// One box of a shard: its place in the whole tensor, and in the shard.
struct ShardBox {
  Box global;
  Box local;
};
std::vector<ShardBox> shard_boxes(const TensorLayout& layout, Holder holder);

// The axes that shard a dimension or a tensor, the micro-batch axis among them.
AxisList sharded_axes(const DimLayout& dim);
AxisList sharded_axes(const TensorLayout& layout);
bool has_micro_batch_axis(const AxisList& axes);
AxisList device_axes(AxisList axes);

// The ranks of a stage that differ from `rank` only on `axes`, ascending.
std::vector<int> group_of(int64_t rank, const AxisList& axes);

// The lowest rank that holds the same shard.
int64_t first_replica(const TensorLayout& layout, int64_t rank);
// Whether no lower rank holds the same shard.
bool is_first_replica(const TensorLayout& layout, int64_t rank);

// "[8/t4/2@2, 3 x 4/2@1 x 64] partial sum 2@4": `/k@s` makes k shards, on ranks s apart, and `/t4`
// makes 4 micro-batches.
std::string describe(const TensorLayout& layout);

}  // namespace shardwright::internal
