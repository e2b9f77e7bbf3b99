#include "parallel/predication/row_owners.h"

#include <algorithm>
#include <numeric>

#include "parallel/layout/factors.h"

namespace shardwright::internal {
namespace {

int64_t period_of(const Owners& owners) { return owners.inner * std::ssize(owners.rows); }

// The owners of `count` elements that lie `stride` apart.
std::vector<int> sampled(const Owners& owners, int64_t stride, int64_t count) {
  std::vector<int> rows(count);
  for (int64_t r = 0; r < count; ++r)
    rows[r] = owners.rows[r * stride / owners.inner % std::ssize(owners.rows)];
  return rows;
}

int64_t product_from(const Shape& extents, size_t first) {
  return element_count({extents.begin() + static_cast<int64_t>(first), extents.end()});
}

// An operand's indices from the outermost on, without those of extent 1.
std::pair<std::vector<int>, Shape> flattened(const Rule& rule, const Rule::Dims& operand) {
  std::vector<int> indices;
  Shape extents;
  for (const std::vector<int>& dim : operand) {
    for (const int index : dim) {
      if (rule.indices[index].extent == 1) continue;
      indices.push_back(index);
      extents.push_back(rule.indices[index].extent);
    }
  }
  return {indices, extents};
}

}  // namespace

Owners compressed(Owners owners) {
  std::vector<int>& rows = owners.rows;
  if (rows.empty()) return {};
  const int64_t size = std::ssize(rows);
  int64_t period = 1;
  while (size % period != 0 || !std::equal(rows.begin() + period, rows.end(), rows.begin()))
    ++period;
  rows.resize(period);
  int64_t run = period;
  for (int64_t r = 1; r < period; ++r) {
    if (rows[r] != rows[r - 1]) run = std::gcd(run, r);
  }
  rows = sampled({1, rows}, run, period / run);
  owners.inner = owners.is_single() ? 1 : owners.inner * run;
  return rows == Owners().rows ? Owners() : owners;
}

Owners owners_of_shards(const TensorLayout& layout) {
  const Shape shape = global_shape(layout);
  for (int64_t d = 0; d < std::ssize(shape); ++d) {
    const DimLayout by_micro_batch = micro_batch_part(layout.dims[d]);
    const AxisList axes = sharded_axes(by_micro_batch);
    if (axes.empty()) continue;
    std::vector<int> rows(shape[d]);
    for (int micro_batch = 0; micro_batch < block_count(axes); ++micro_batch) {
      for (const Range& range : local_ranges(by_micro_batch, {0, micro_batch}))
        std::fill(rows.begin() + range.begin, rows.begin() + range.end, micro_batch);
    }
    return owners_along(std::move(rows), shape, d, -1);
  }
  return {};
}

std::optional<Owners> merged(const Owners& a, const Owners& b) {
  if (a == Owners() || a == b) return b;
  if (b == Owners()) return a;
  if (a.lookup != b.lookup) return std::nullopt;
  const int64_t inner = std::gcd(a.is_single() ? b.inner : a.inner,  //
                                 b.is_single() ? a.inner : b.inner);
  const int64_t count = std::lcm(period_of(a), period_of(b)) / inner;
  std::vector<int> rows = sampled(a, inner, count);
  const std::vector<int> others = sampled(b, inner, count);
  for (int64_t r = 0; r < count; ++r) {
    if (rows[r] == Owners::kEvery) rows[r] = others[r];
    if (others[r] != Owners::kEvery && others[r] != rows[r]) return std::nullopt;
  }
  return compressed({inner, std::move(rows), a.lookup});
}

OwnerSpan span_of(const Owners& owners, const Shape& extents) {
  if (owners.is_single()) return {0, 0, owners.rows};
  OwnerSpan span{0, extents.size(), {}};
  while (owners.inner % product_from(extents, span.last - 1) == 0) --span.last;
  while (product_from(extents, span.first + 1) % period_of(owners) == 0) ++span.first;
  const int64_t stride = product_from(extents, span.last);
  span.rows = sampled(owners, stride, product_from(extents, span.first) / stride);
  return span;
}

int owner_at(const Owners& owners, const Shape& shape, const Shape& at) {
  int64_t element = 0;
  for (size_t d = 0; d < shape.size(); ++d) element = element * shape[d] + at[d];
  return owners.rows[element / owners.inner % std::ssize(owners.rows)];
}

Owners with_sole_owner(Owners owners) {
  const int owner = std::ranges::max(owners.rows);
  const auto agrees = [&](int row) { return row == owner || row == Owners::kEvery; };
  return std::ranges::all_of(owners.rows, agrees) ? Owners{1, {owner}, owners.lookup} : owners;
}

Owners owners_along(std::vector<int> rows, const Shape& shape, int64_t axis, int lookup) {
  if (element_count(shape) == 0) return {};
  return compressed({product_from(shape, axis + 1), std::move(rows), lookup});
}

IndexOwners in_indices(const Rule& rule, const Rule::Dims& operand, const Owners& owners) {
  const auto [indices, extents] = flattened(rule, operand);
  OwnerSpan span = span_of(owners, extents);
  return {{indices.begin() + static_cast<int64_t>(span.first),
           indices.begin() + static_cast<int64_t>(span.last)},
          compressed({1, std::move(span.rows), owners.lookup})};
}

std::optional<Owners> in_operand(const Rule& rule, const Rule::Dims& operand,
                                 const IndexOwners& owners) {
  const auto [indices, extents] = flattened(rule, operand);
  if (element_count(extents) == 0) return Owners();
  if (owners.owners.is_single()) return owners.owners;
  const auto found =
      std::search(indices.begin(), indices.end(), owners.indices.begin(), owners.indices.end());
  if (found == indices.end()) return std::nullopt;
  Owners result = owners.owners;
  result.inner *= product_from(extents, found - indices.begin() + owners.indices.size());
  return result;
}

}  // namespace shardwright::internal
