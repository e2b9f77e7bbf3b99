// The loop nest of a generated call: its fewest indices, and which template it fits.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "core/device/call.h"

namespace shardwright::internal::fuse {

// A call in the builder's normal form, without the indices that it does not need, and with
// neighbours that every access walks as one merged.
Call coalesce(const Call& call);

// Any generated call likewise, after its indices are put in the order of its largest operand.
Call coalesce_in_memory_order(const Call& call);

// A nest as the running products of its extents: [8, 4, 2] is {1, 8, 32, 64}. Two nests walk their
// elements together if the union of their splits also describes a nest.
using Splits = std::set<int64_t>;
Splits splits_of(const Shape& extents);
std::optional<Shape> extents_of(const Splits& splits);

// What one coalesced call, or a group of them, loops over.
struct IterationSpace {
  Splits splits;
  int64_t rows = 0;        // Where reductions divide the nest; 0 without any.
  bool by_row = false;     // It reduces the indices after `rows`.
  bool by_column = false;  // It reduces those up to `rows`. Later terms cannot use such a result.
  bool irregular = false;  // It does something else, and so stays alone.

  int64_t size() const { return *splits.rbegin(); }
  bool pointwise() const { return rows == 0 && !irregular; }
};

IterationSpace space_of(const Call& call);

// The nest of one kernel that does the work of both, if a fast template has one.
std::optional<IterationSpace> common_space(const IterationSpace& a, const IterationSpace& b);

// For an access over a call's indices, a form that is equal for two calls when, in their common
// nest, each iteration touches one element through both.
View walk_of(const View& access);

}  // namespace shardwright::internal::fuse
