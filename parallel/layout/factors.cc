#include "parallel/layout/factors.h"

#include <algorithm>
#include <numeric>

namespace shardwright::internal {
namespace {

int64_t top_of(Axis axis) { return axis.stride * axis.size; }

// Neighbouring digits in their own order are one digit.
AxisList merged(const AxisList& axes) {
  AxisList result;
  for (Axis axis : axes) {
    if (axis.size == 1) continue;
    if (!result.empty() && !axis.is_micro_batch() && result.back().stride == top_of(axis)) {
      result.back() = {result.back().size * axis.size, axis.stride};
    } else {
      result.push_back(axis);
    }
  }
  return result;
}

// A factor as an outer one of size `outer` times an inner one, with the same blocks.
std::optional<std::pair<Factor, Factor>> split_factor(const Factor& factor, int64_t outer) {
  const int64_t inner = factor.size / outer;
  if (outer % block_count(factor.axes) == 0) return {{{outer, factor.axes}, {inner, {}}}};
  const auto parts = take_prefix(factor.axes, outer);
  if (!parts) return std::nullopt;
  return {{{outer, parts->first}, {inner, parts->second}}};
}

std::optional<std::vector<DimLayout>> split_exactly(DimLayout dim, const Shape& extents) {
  std::vector<DimLayout> pieces(extents.size());
  auto next = dim.begin();
  for (size_t i = 0; i + 1 < extents.size(); ++i) {
    int64_t left = extents[i];
    if (left == 1) pieces[i].push_back(next != dim.end() && next->size == 1 ? *next++ : Factor());
    while (left > 1) {
      if (left % next->size == 0) {
        left /= next->size;
        pieces[i].push_back(*next++);
        continue;
      }
      const auto parts = next->size % left == 0 ? split_factor(*next, left) : std::nullopt;
      if (!parts) return std::nullopt;
      pieces[i].push_back(parts->first);
      *next = parts->second;
      left = 1;
    }
  }
  pieces.back().assign(next, dim.end());
  if (pieces.back().empty()) pieces.back().emplace_back();
  return pieces;
}

Shape sizes_of(const DimLayout& dim) {
  Shape sizes;
  for (const Factor& factor : dim) sizes.push_back(factor.size);
  return sizes;
}

// `dim` with a boundary between factors wherever `other` has one.
std::optional<DimLayout> refined_by(const DimLayout& dim, const DimLayout& other) {
  const auto pieces = split_exactly(dim, sizes_of(other));
  if (!pieces) return std::nullopt;
  DimLayout result;
  for (const DimLayout& piece : *pieces) result.insert(result.end(), piece.begin(), piece.end());
  return result;
}

// Both shardings, spelled with factors of the same sizes.
std::optional<std::pair<DimLayout, DimLayout>> aligned(const DimLayout& a, const DimLayout& b) {
  const auto first = refined_by(a, b);
  const auto second = first ? refined_by(b, *first) : std::nullopt;
  if (!first || !second || sizes_of(*first) != sizes_of(*second)) return std::nullopt;
  return {{*first, *second}};
}

// Drops the innermost device axis, or the micro-batch axis if there is no other.
void drop_an_axis(DimLayout& dim) {
  for (auto factor = dim.rbegin(); factor != dim.rend(); ++factor) {
    if (!factor->axes.empty() && !factor->axes.back().is_micro_batch())
      return factor->axes.pop_back();
  }
  for (Factor& factor : dim) factor.axes.clear();
}

}  // namespace

bool independent(const AxisList& a, const AxisList& b) {
  for (Axis x : a) {
    for (Axis y : b) {
      const bool apart = x.is_micro_batch() || y.is_micro_batch()
                             ? x.is_micro_batch() != y.is_micro_batch()
                             : x.stride % top_of(y) == 0 || y.stride % top_of(x) == 0;
      if (!apart) return false;
    }
  }
  return true;
}

AxisList joined(AxisList a, const AxisList& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

AxisList as_set(AxisList axes) {
  std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride > b.stride; });
  return merged(axes);
}

std::optional<AxisList> subtract(AxisList all, const AxisList& part) {
  all = as_set(std::move(all));
  for (Axis taken : part) {
    const auto holder = std::find_if(all.begin(), all.end(), [taken](Axis axis) {
      if (axis.is_micro_batch() || taken.is_micro_batch()) return axis == taken;
      return taken.stride % axis.stride == 0 && top_of(axis) % top_of(taken) == 0;
    });
    if (holder == all.end()) return std::nullopt;
    const Axis whole = *holder;
    all.erase(holder);
    if (whole == taken) continue;
    all = as_set(joined(all, {{top_of(whole) / top_of(taken), top_of(taken)},
                              {taken.stride / whole.stride, whole.stride}}));
  }
  return all;
}

std::optional<std::pair<AxisList, AxisList>> take_prefix(const AxisList& axes, int64_t count) {
  AxisList prefix;
  AxisList rest;
  for (Axis axis : merged(axes)) {
    if (count == 1) {
      rest.push_back(axis);
    } else if (count % axis.size == 0) {
      prefix.push_back(axis);
      count /= axis.size;
    } else if (axis.size % count == 0 && !axis.is_micro_batch()) {
      prefix.push_back({count, top_of(axis) / count});
      rest.push_back({axis.size / count, axis.stride});
      count = 1;
    } else {
      return std::nullopt;
    }
  }
  if (count != 1) return std::nullopt;
  return {{prefix, rest}};
}

DimLayout canonical(const DimLayout& dim) {
  DimLayout result;
  for (const Factor& given : dim) {
    Factor factor{given.size, merged(given.axes)};
    if (factor.size == 1 && factor.axes.empty()) continue;
    while (!result.empty()) {
      const Factor& outer = result.back();
      // The micro-batch axis stays the outermost one of its factor.
      const bool one_each =
          block_count(outer.axes) == outer.size && !has_micro_batch_axis(factor.axes);
      if (!one_each && !(factor.axes.empty() && is_even(outer))) break;
      factor = {outer.size * factor.size, merged(joined(outer.axes, factor.axes))};
      result.pop_back();
    }
    result.push_back(std::move(factor));
  }
  if (result.empty()) result.emplace_back();
  return result;
}

std::vector<DimLayout> split_dim(DimLayout dim, const Shape& extents) {
  while (true) {
    if (auto pieces = split_exactly(dim, extents)) {
      for (DimLayout& piece : *pieces) piece = canonical(piece);
      return std::move(*pieces);
    }
    drop_an_axis(dim);
    dim = canonical(dim);
  }
}

DimLayout micro_batch_part(DimLayout dim) {
  for (Factor& factor : dim) {
    AxisList& axes = factor.axes;
    axes.erase(std::remove_if(axes.begin(), axes.end(), std::not_fn(&Axis::is_micro_batch)),
               axes.end());
  }
  return canonical(dim);
}

DimLayout device_part(DimLayout dim) {
  for (Factor& factor : dim) factor.axes = device_axes(factor.axes);
  return canonical(dim);
}

bool same_micro_batches(const TensorLayout& a, const TensorLayout& b) {
  return std::equal(a.dims.begin(), a.dims.end(), b.dims.begin(),
                    [](const DimLayout& x, const DimLayout& y) {
                      return micro_batch_part(x) == micro_batch_part(y);
                    });
}

DimLayout overlay(const DimLayout& by_micro_batch, const DimLayout& sharding) {
  if (micro_batch_part(sharding) == by_micro_batch) return sharding;
  const DimLayout devices = device_part(sharding);
  if (auto both = aligned(by_micro_batch, devices)) {
    for (size_t f = 0; f < both->first.size(); ++f) {
      both->first[f].axes = joined(both->first[f].axes, both->second[f].axes);
    }
    return canonical(both->first);
  }
  // The ranks' blocks cross those of the micro-batches, so the ranks share out each micro-batch
  // instead.
  DimLayout result = by_micro_batch;
  for (Factor& factor : result) {
    if (has_micro_batch_axis(factor.axes)) factor.axes = joined(factor.axes, sharded_axes(devices));
  }
  return canonical(result);
}

std::optional<AxisList> added_axes(const DimLayout& coarse, const DimLayout& fine) {
  if (coarse == fine) return AxisList();
  const auto both = aligned(coarse, fine);
  if (!both) return std::nullopt;
  AxisList added;
  for (size_t f = 0; f < both->first.size(); ++f) {
    const AxisList& shared = both->first[f].axes;
    const auto parts = take_prefix(both->second[f].axes, block_count(shared));
    if (!parts || parts->first != merged(shared)) return std::nullopt;
    added = joined(added, parts->second);
  }
  return added;
}

// Equal shards come first, as they need no padding and give every rank one program. Then the first
// dimension, whose shards are contiguous.
std::optional<TensorLayout> shard_further(TensorLayout layout, const AxisList& axes) {
  for (const bool even : {true, false}) {
    for (DimLayout& dim : layout.dims) {
      if (dim.empty() || !is_one_range(dim)) continue;
      const Factor finer{dim[0].size, joined(dim[0].axes, axes)};
      if (finer.size < block_count(finer.axes) || (even && !is_even(finer))) continue;
      dim[0] = finer;
      dim = canonical(dim);
      return layout;
    }
  }
  return std::nullopt;
}

bool is_even(const Factor& factor) { return factor.size % block_count(factor.axes) == 0; }

// The test leaves out what the count divides evenly. So [2, 7168] sharded by 2 and 3 gets the same
// grain as [14336] by 6, and a reshape between them moves nothing.
int64_t shard_grain(int64_t size, int64_t count) {
  constexpr int64_t kGrain = 8;
  constexpr int64_t kLeastShard = 128;  // The largest shard then grows by a sixteenth at most.
  const bool is_worth_it = size % count != 0 && size / count >= kLeastShard;
  return is_worth_it && size / std::gcd(size, count) % kGrain == 0 ? kGrain : 1;
}

bool is_one_range(const DimLayout& dim) {
  return dim.empty() || std::all_of(dim.begin() + 1, dim.end(),
                                    [](const Factor& factor) { return factor.axes.empty(); });
}

}  // namespace shardwright::internal
