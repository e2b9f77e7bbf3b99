#include "kernels/fuse/iteration_space.h"

#include <algorithm>
#include <bit>

#include "kernels/fuse/builder.h"
#include "kernels/fuse/views.h"

namespace shardwright::internal::fuse {
namespace {

// More indices than this cost more in subscripts than fusion saves.
constexpr size_t kMostIndices = 8;

// What decides whether two indices of a call in normal form can be one.
struct IndexUses {
  std::vector<Shape> strides;  // Of each load and store, by index.
  std::vector<uint64_t> reductions;
  uint64_t looped = 0;
  uint64_t as_values = 0;

  explicit IndexUses(const Call& call) {
    const Compute& body = call.body;
    const auto add_access = [&](const View& view, const TermList& subscripts) {
      Shape& by_index = strides.emplace_back(body.extents.size());
      for (size_t dim = 0; dim < subscripts.size(); ++dim) {
        const int index = plain_index(body, subscripts[dim]);
        if (index >= 0) by_index[index] = view.strides[dim];
      }
    };
    for (const Term& term : body.terms) {
      if (term.code == Code::kLoad) {
        add_access(call.inputs[term.integer], term.args);
      } else {
        as_values |= plain_indices(body, term.args);
      }
      if (term.code == Code::kReduce) reductions.push_back(term.integer);
    }
    const std::vector<uint64_t> varies = free_indices(body);
    for (size_t k = 0; k < body.stores.size(); ++k) {
      add_access(call.outputs[k], body.stores[k].at);
      as_values |= plain_indices(body, {body.stores[k].value});
      for (int subscript : body.stores[k].at) looped |= varies[subscript];
    }
    for (uint64_t bits : reductions) looped |= bits;
  }

  bool can_merge(int outer, int inner, int64_t inner_extent) const {
    const uint64_t both = uint64_t{1} << outer | uint64_t{1} << inner;
    const auto walks_as_one = [&](const Shape& s) { return s[outer] == s[inner] * inner_extent; };
    const auto divides = [&](uint64_t bits) { return std::popcount(bits & both) == 1; };
    return (as_values & both) == 0 && std::all_of(strides.begin(), strides.end(), walks_as_one) &&
           std::none_of(reductions.begin(), reductions.end(), divides);
  }
};

// Of a merged run of indices, the innermost takes the whole run's range and the others become 0.
Call merge_neighbours(const Call& call, const IndexUses& uses, const std::vector<int>& order) {
  Shape extents;
  std::vector<int> innermost;
  for (int index : order) {
    const int64_t extent = call.body.extents[index];
    if (innermost.empty() || !uses.can_merge(innermost.back(), index, extent)) {
      extents.push_back(1);
      innermost.emplace_back();
    }
    extents.back() *= extent;
    innermost.back() = index;
  }
  CallBuilder builder(extents);
  const std::vector<Address> merged = builder.indices();
  std::vector<Address> indices(call.body.extents.size());
  for (size_t run = 0; run < merged.size(); ++run) indices[innermost[run]] = merged[run];
  builder.append(call, indices);
  return builder.finish(call.name);
}

}  // namespace

Call coalesce(const Call& call) {
  const IndexUses uses(call);
  return merge_neighbours(call, uses, set_bits(uses.looped));
}

Call coalesce_in_memory_order(const Call& any) {
  CallBuilder builder(any.body.extents);
  builder.append(any, builder.indices());
  const Call call = builder.finish(any.name);

  const IndexUses uses(call);
  const auto elements = [&](const Shape& strides) {
    int64_t count = 1;
    for (size_t i = 0; i < strides.size(); ++i) count *= strides[i] == 0 ? 1 : call.body.extents[i];
    return count;
  };
  // From the back, so that a store wins a tie.
  const auto largest =
      std::max_element(uses.strides.rbegin(), uses.strides.rend(),
                       [&](const Shape& a, const Shape& b) { return elements(a) < elements(b); });
  return merge_neighbours(call, uses, by_stride({.strides = *largest}, set_bits(uses.looped)));
}

Splits splits_of(const Shape& extents) {
  Splits splits{1};
  for (int64_t extent : extents) splits.insert(*splits.rbegin() * extent);
  return splits;
}

std::optional<Shape> extents_of(const Splits& splits) {
  Shape extents;
  int64_t outer = 1;
  for (int64_t split : splits) {
    if (split % outer != 0) return std::nullopt;
    if (split > outer) extents.push_back(split / outer);
    outer = split;
  }
  if (extents.size() > kMostIndices) return std::nullopt;
  return extents;
}

IterationSpace space_of(const Call& call) {
  const Compute& body = call.body;
  IterationSpace space{splits_of(body.extents)};
  const uint64_t all = (uint64_t{1} << body.extents.size()) - 1;
  uint64_t reduced = 0;
  const Term* last = nullptr;
  for (const Term& term : body.terms) {
    if (term.code != Code::kReduce) continue;
    space.irregular |= last != nullptr && !are_siblings(*last, term);
    last = &term;
    reduced = term.integer;
  }
  for (const Store& store : body.stores) {
    space.irregular |= plain_indices(body, store.at) != (all & ~reduced);
  }
  if (reduced == 0) return space;

  const auto is_leading = [](uint64_t bits) { return (bits & (bits + 1)) == 0; };
  space.by_column = is_leading(reduced);
  space.by_row = !space.by_column && is_leading(all & ~reduced);
  space.irregular |= !space.by_column && !space.by_row;
  space.rows = 1;
  for (int index : set_bits(space.by_column ? reduced : all & ~reduced)) {
    space.rows *= body.extents[index];
  }
  return space;
}

std::optional<IterationSpace> common_space(const IterationSpace& a, const IterationSpace& b) {
  if (a.irregular || b.irregular) return std::nullopt;
  const IterationSpace& large = a.size() >= b.size() ? a : b;
  const IterationSpace& small = a.size() >= b.size() ? b : a;
  const bool alike = a.size() == b.size() && (a.rows == b.rows || a.rows == 0 || b.rows == 0);
  const bool once_a_row = large.by_row && small.pointwise() && small.size() == large.rows;
  if (!alike && !once_a_row) return std::nullopt;

  IterationSpace space{a.splits, std::max(a.rows, b.rows), a.by_row || b.by_row,
                       a.by_column || b.by_column};
  space.splits.insert(b.splits.begin(), b.splits.end());
  if (!extents_of(space.splits)) return std::nullopt;
  return space;
}

View walk_of(const View& access) {
  View walk = coalesced(access);
  // A value of a row is the same all along the row.
  if (!walk.strides.empty() && walk.strides.back() == 0) {
    walk.shape.pop_back();
    walk.strides.pop_back();
  }
  return walk;
}

}  // namespace shardwright::internal::fuse
