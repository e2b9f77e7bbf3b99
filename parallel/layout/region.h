// Sets of a tensor's elements that are a product of one set for each dimension, and the strided
// copies between them. Shards and their intersections are such sets.
#pragma once

#include <vector>

#include "core/device/call.h"
#include "parallel/layout/layout.h"

namespace shardwright::internal {

// For each dimension, ascending ranges. In memory its elements lie densely, in that order.
using Region = std::vector<std::vector<Range>>;

Region region_of(const TensorLayout& layout, Holder holder);
Region intersect(const Region& a, const Region& b);
int64_t size_of_region(const Region& region);

// A region that begins `offset` elements into a buffer.
struct Placed {
  const Region& region;
  int buffer = 0;
  int64_t offset = 0;
};

// The copies that move `part`, which lies within both, from one to the other.
std::vector<Call> copies_of(const Region& part, const Placed& from, const Placed& to, DType dtype);

// Where `part` begins within `whole`, if it is one unbroken run there; else -1.
int64_t run_within(const Region& part, const Region& whole);

}  // namespace shardwright::internal
