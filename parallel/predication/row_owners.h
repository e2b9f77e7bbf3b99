// Which micro-batch holds the true value of each element of a tensor. See
// parallel/predication/predication.h.
#pragma once

#include <optional>
#include <vector>

#include "core/op/rule.h"
#include "parallel/layout/layout.h"

namespace shardwright::internal {

// Element e, in row-major order, belongs to row (e / inner) % rows.size(). So a reshape changes
// nothing, and a tensor that has one owner has one row.
struct Owners {
  static constexpr int kEvery = -1;  // The row is true in every micro-batch.

  int64_t inner = 1;
  std::vector<int> rows = {kEvery};  // For each row, its micro-batch.
  // If the rows were looked up by ids that are known only in a step, this numbers that look-up, and
  // `rows` has each row's place among its ids.
  int lookup = -1;

  bool is_single() const { return rows.size() == 1; }
  bool operator==(const Owners&) const = default;
};

// The same owners in the fewest rows.
Owners compressed(Owners owners);

// The owners of a value whose micro-batches each hold their own shard of `layout`.
Owners owners_of_shards(const TensorLayout& layout);

// The owners of an elementwise function of both. It is nothing if an element would have two.
std::optional<Owners> merged(const Owners& a, const Owners& b);

// Some neighbouring dimensions, or indices, that decide the owner, and the owner at each of their
// places in row-major order.
struct OwnerSpan {
  size_t first = 0;
  size_t last = 0;  // Exclusive.
  std::vector<int> rows;
};
OwnerSpan span_of(const Owners& owners, const Shape& extents);

// The owner of the element `at` of a tensor of that shape.
int owner_at(const Owners& owners, const Shape& shape, const Shape& at);

// If the rows have one owner apart from `kEvery`, it gets them all.
Owners with_sole_owner(Owners owners);

// From the owner of each slice along `axis`.
Owners owners_along(std::vector<int> rows, const Shape& shape, int64_t axis, int lookup);

// Owners in terms of a node's indices, so that they can pass from one operand to another.
struct IndexOwners {
  std::vector<int> indices;  // Those that decide the owner. There are none if it is single.
  Owners owners;             // Of the tensor whose dimensions are those indices.
};
IndexOwners in_indices(const Rule& rule, const Rule::Dims& operand, const Owners& owners);
// The inverse. It is nothing unless the operand has those indices, side by side and in order.
std::optional<Owners> in_operand(const Rule& rule, const Rule::Dims& operand,
                                 const IndexOwners& owners);

}  // namespace shardwright::internal
