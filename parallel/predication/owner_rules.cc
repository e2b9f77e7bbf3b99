#include "parallel/predication/owner_rules.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/op/attributes.h"
#include "core/op/op.h"
#include "core/passes/batch/value_numbering.h"

namespace shardwright::internal {
namespace {

// The owners of one padded sample are followed in several dimensions only up to this many rows.
constexpr int64_t kMostRows = 1 << 16;

std::optional<IndexOwners> merged(const Rule& rule, const IndexOwners& a, const IndexOwners& b) {
  if (a.indices.empty() || b.indices.empty() || a.indices == b.indices) {
    const std::optional<Owners> both = merged(a.owners, b.owners);
    if (!both) return std::nullopt;
    return IndexOwners{a.indices.empty() ? b.indices : a.indices, *both};
  }
  const std::optional<Owners> first = in_operand(rule, rule.outputs[0], a);
  const std::optional<Owners> second = in_operand(rule, rule.outputs[0], b);
  const std::optional<Owners> both = first && second ? merged(*first, *second) : std::nullopt;
  if (!both) return std::nullopt;
  return in_indices(rule, rule.outputs[0], *both);
}

// The sharding rule says that each place of a shardable index is computed apart from the others.
std::optional<OwnedResults> follow_rule(const Rule& rule, const std::vector<Owners>& inputs) {
  IndexOwners all;
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    const auto both = merged(rule, all, in_indices(rule, rule.inputs[slot], inputs[slot]));
    if (!both) return std::nullopt;
    all = *both;
  }
  if (all.owners.is_single()) all.indices.clear();
  const auto is_shardable = [&](int index) { return rule.indices[index].shardable; };
  if (!std::ranges::all_of(all.indices, is_shardable)) return std::nullopt;

  const auto is_reduced = [&](int index) {
    return std::ranges::none_of(rule.outputs, [&](const Rule::Dims& output) {
      return std::ranges::any_of(
          output, [&](const std::vector<int>& dim) { return std::ranges::count(dim, index) > 0; });
    });
  };
  if (std::ranges::any_of(all.indices, is_reduced)) return OwnedResults{{}, all};
  OwnedResults results;
  for (const Rule::Dims& output : rule.outputs) {
    const std::optional<Owners> owners = in_operand(rule, output, all);
    if (!owners) return std::nullopt;
    results.outputs.push_back(*owners);
  }
  return results;
}

// The owners of rows that stand one for each id, in the ids' order.
Owners one_row_for_each_id(const Shape& table, int64_t axis, int64_t ids, int lookup) {
  Shape shape = table;
  shape[axis] = ids;
  std::vector<int> places(ids);
  std::iota(places.begin(), places.end(), 0);
  return owners_along(std::move(places), shape, axis, lookup);
}

// For a slice, a join or a flip: turns `at` from a place in its result into the place that it reads
// there, and gives that input's number. It is -1 for padding.
int source_of(const Ir& ir, const Node& node, Shape& at) {
  const Op& op = *node.op;
  const Shape& from = ir.type(node.inputs[0]).shape;
  if (op.is(Movement::kFlip)) {
    const std::vector<bool> flipped = chosen_dims(attr<Axes>(node.attrs, "axes"), at.size());
    for (size_t d = 0; d < at.size(); ++d) at[d] = flipped[d] ? from[d] - 1 - at[d] : at[d];
    return 0;
  }
  const int64_t axis = axis_of(node.attrs, at.size());
  int64_t& place = at[axis];
  if (op.is(Movement::kConcat)) {
    int slot = 0;
    while (place >= ir.type(node.inputs[slot]).shape[axis])
      place -= ir.type(node.inputs[slot++]).shape[axis];
    return slot;
  }
  const auto start = attr<int64_t>(node.attrs, "start");
  const auto step = attr<int64_t>(node.attrs, "step");
  if (op.is(Movement::kSlice)) {
    place = (start < 0 ? start + from[axis] : start) + place * step;
    return 0;
  }
  const int64_t offset = place - start;
  place = offset / step;
  return offset >= 0 && offset % step == 0 && place < from[axis] ? 0 : -1;
}

}  // namespace

std::optional<OwnedResults> OwnerRules::follow(const Node& node, const Rule& rule,
                                               std::vector<Owners> inputs) {
  const std::optional<OwnedResults> exact = follow_exactly(node, rule, inputs);
  if (exact && !exact->outputs.empty()) return exact;
  // Padding is true in every micro-batch, but any op can take a value that has just one owner.
  std::ranges::transform(inputs, inputs.begin(), with_sole_owner);
  const std::optional<OwnedResults> coarse = follow_exactly(node, rule, inputs);
  return coarse ? coarse : exact;
}

std::optional<OwnedResults> OwnerRules::follow_exactly(const Node& node, const Rule& rule,
                                                       const std::vector<Owners>& inputs) {
  std::optional<Owners> owners;
  if (node.op->is(kLookup) && inputs[1] == Owners()) {
    if (node.op->is(IndexedAccess::kGatherSlices)) owners = follow_gather(node, inputs[0]);
    if (node.op->is(IndexedAccess::kSumRows)) owners = follow_scatter(node, inputs[0]);
  } else {
    owners = follow_move(node, inputs);
  }
  return owners ? OwnedResults{{*owners}} : follow_rule(rule, inputs);
}

// Slices, joins and flips move the owners with their rows.
std::optional<Owners> OwnerRules::follow_move(const Node& node,
                                              const std::vector<Owners>& inputs) const {
  const Op& op = *node.op;
  if (!op.is(Movement::kSlice) && !op.is(Movement::kPad) && !op.is(Movement::kConcat) &&
      !op.is(Movement::kFlip))
    return std::nullopt;
  const Shape& shape = ir_.type(node.outputs[0]).shape;
  if (element_count(shape) == 0) return Owners();
  if (op.is(Movement::kFlip) && inputs[0].is_single()) return inputs[0];

  // The dimensions from `first` to `last` are those that decide an owner, before or after.
  size_t first = op.is(Movement::kFlip) ? shape.size() : axis_of(node.attrs, shape.size());
  size_t last = op.is(Movement::kFlip) ? 0 : first + 1;
  const size_t axis = first;
  int lookup = -1;
  bool has_owner = false;
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    if (inputs[slot] == Owners()) continue;
    if (std::exchange(has_owner, true) && inputs[slot].lookup != lookup) return std::nullopt;
    lookup = inputs[slot].lookup;
    if (inputs[slot].is_single()) continue;
    const OwnerSpan span = span_of(inputs[slot], ir_.type(node.inputs[slot]).shape);
    // The sharding rule serves a move along another dimension, but for the gradient of a slice such
    // as h[b, :n]. That is padded along both, and only its one sample's rows may keep their owner.
    if (!op.is(Movement::kFlip) && (axis < span.first || axis >= span.last) &&
        !with_sole_owner(inputs[slot]).is_single())
      return std::nullopt;
    first = std::min(first, span.first);
    last = std::max(last, span.last);
  }

  const Shape strides = dense_strides(shape);
  const int64_t inner = strides[last - 1];
  const int64_t count = strides[first] * shape[first] / inner;
  if (count > kMostRows && last > first + 1 && with_sole_owner(inputs[0]) != inputs[0]) {
    std::vector<Owners> coarse = inputs;
    coarse[0] = with_sole_owner(inputs[0]);
    return follow_move(node, coarse);
  }
  std::vector<int> rows(count);
  for (int64_t r = 0; r < std::ssize(rows); ++r) {
    Shape at(shape.size());
    for (size_t d = first; d < last; ++d) at[d] = r * inner / strides[d] % shape[d];
    const int slot = source_of(ir_, node, at);
    rows[r] =
        slot < 0 ? Owners::kEvery : owner_at(inputs[slot], ir_.type(node.inputs[slot]).shape, at);
  }
  return compressed({inner, std::move(rows), lookup});
}

std::optional<Owners> OwnerRules::follow_gather(const Node& node, const Owners& table) {
  if (table.is_single()) return std::nullopt;
  const Shape& shape = ir_.type(node.inputs[0]).shape;
  const int64_t axis = axis_of(node.attrs, shape.size());
  OwnerSpan span = span_of(table, shape);
  if (span.first != axis || span.last != axis + 1) return std::nullopt;
  std::ranges::replace(span.rows, Owners::kEvery, 0);
  const OwnedLookup lookup{first_equal(node.inputs[1]), std::move(span.rows), table.lookup};
  const auto number = std::ranges::find(lookups_, lookup) - lookups_.begin();
  if (number == std::ssize(lookups_)) lookups_.push_back(lookup);
  return one_row_for_each_id(shape, axis, element_count(ir_.type(node.inputs[1]).shape),
                             static_cast<int>(number));
}

// Rows that go back by the ids that they came by, as their gradients do, reach only rows of their
// own micro-batch.
std::optional<Owners> OwnerRules::follow_scatter(const Node& node, const Owners& rows) {
  if (rows.lookup < 0 || attr<bool>(node.attrs, "along")) return std::nullopt;
  const OwnedLookup& lookup = lookups_[rows.lookup];
  const Shape& shape = ir_.type(node.outputs[0]).shape;
  const int64_t axis = axis_of(node.attrs, shape.size());
  if (lookup.ids != first_equal(node.inputs[1]) || shape[axis] != std::ssize(lookup.rows))
    return std::nullopt;
  const Owners as_taken =
      one_row_for_each_id(shape, axis, element_count(ir_.type(lookup.ids).shape), rows.lookup);
  if (merged(rows, as_taken) != as_taken) return std::nullopt;
  return owners_along(lookup.rows, shape, axis, lookup.earlier);
}

int OwnerRules::first_equal(int value) {
  if (first_equals_.empty()) first_equals_ = first_equals(ir_);
  return first_equals_[value];
}

}  // namespace shardwright::internal
