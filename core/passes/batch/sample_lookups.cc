#include "core/passes/batch/sample_lookups.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/op/attributes.h"
#include "core/op/builders.h"
#include "core/ops/elementwise.h"
#include "core/ops/structure.h"

namespace shardwright::internal {
namespace {

// Whether each id is for one element, and not for a slice.
bool indexes_elements(const Op& op) {
  return op.is(IndexedAccess::kGatherElements) || op.is(IndexedAccess::kScatterElements);
}

// The table as the ids see it. With no axis, that is flattened.
struct LookupTable {
  LookupTable(const Attrs& attrs, const Shape& given)
      : shape(attrs.contains("axis") ? given : Shape{element_count(given)}),
        dim(attrs.contains("axis") ? axis_of(attrs, given.size()) : 0) {}

  int64_t height() const { return shape[dim]; }
  // The shape of so many rows.
  Shape rows(int64_t count) const {
    Shape result = shape;
    result[dim] = count;
    return result;
  }

  Shape shape;
  int64_t dim;
};

// Where `size` samples may lie in a dimension about which nothing is known: outermost, innermost,
// or as they do in another operand.
BatchAxes likely_axes(int64_t dim, int64_t extent, int64_t size, int64_t other_outer) {
  BatchAxes axes;
  if (extent % size != 0) return axes;
  const int64_t rest = extent / size;
  for (const int64_t outer : std::set<int64_t>{1, other_outer, rest}) {
    if (rest % outer == 0) axes.push_back({dim, outer, size, rest / outer});
  }
  return axes;
}

// The residues of each sample's ids, counted from the first row of that sample.
IndexInterval from_own_row(IndexInterval residue, const BatchAxis& table, int64_t sample) {
  const auto own = static_cast<double>(sample * table.inner);
  const auto period = static_cast<double>(table.period());
  const double first = own + std::floor((residue.low - own) / period) * period;
  return {residue.low - first, residue.high - first};
}

bool stays_in_sample(const std::vector<IndexBounds>& ids, const BatchAxis& table) {
  for (int64_t s = 0; s < table.size; ++s) {
    if (!ids[s].residue.is_bounded() ||
        from_own_row(ids[s].residue, table, s).high >= static_cast<double>(table.inner))
      return false;
  }
  return true;
}

// Whether every sample adds the same input to the same place among its own rows. The place may be
// just before them, as in arange(B) * T + lengths - 1.
bool match_offsets(const std::vector<IndexBounds>& ids, const BatchAxis& table,
                   SampleLookup& lookup) {
  const auto place = [&](int64_t s) {
    return from_own_row({ids[s].base.low + 1, ids[s].base.high + 1}, table, s);
  };
  if (table.inner == 1 || ids[0].addend.empty() || place(0).low > static_cast<double>(table.inner))
    return false;
  for (int64_t s = 0; s < table.size; ++s) {
    if (ids[s].addend != ids[0].addend || !place(s).is_point() || place(s).low != place(0).low)
      return false;
  }
  const int64_t first = 1 - static_cast<int64_t>(place(0).low);
  lookup.offsets = ids[0].addend;
  lookup.allowed = {first, first + table.inner};
  return true;
}

bool has_plain_shapes(const Types& types, const LookupTable& table, const Op& op) {
  const Shape& ids = types[1].shape;
  if (element_count(table.shape) == 0 || element_count(ids) == 0 ||
      table.shape.size() + ids.size() >= kMaxDimensions)
    return false;
  if (!indexes_elements(op)) return true;
  return ids == table.rows(ids[table.dim]) &&
         (types.size() == 2 || types[2].shape.empty() || types[2].shape == ids);
}

BatchAxis axis_of_result(const Node& node, const LookupTable& table, const BatchAxes& inputs) {
  if (node.inputs.size() == 3) return inputs[0];
  if (indexes_elements(*node.op)) return inputs[1];
  BatchAxis axis = inputs[1];
  axis.dim += table.dim;
  return axis;
}

// A table, ids and a source, each with its dimension of rows as two: [samples, rows of a sample].
class BatchedLookup {
 public:
  BatchedLookup(const Op& op, const Attrs& attrs, const Tensors& inputs, const BatchAxes& axes)
      : along_(indexes_elements(op)),
        table_(attrs, inputs[0].shape()),
        in_table_(reshaped(axes[0], inputs[0].shape(), table_.shape)),
        in_rows_(axes[1]),
        x_(group_by_sample(inputs[0].reshape(table_.shape), in_table_)) {
    Tensor ids = op.is(kWrapsIds) ? ops::WrapIndices(table_.height())(inputs[1])
                                  : converted(inputs[1], DType::kInt64);
    if (!along_) {
      in_rows_ = reshaped(axes[1], ids.shape(), {element_count(ids.shape())});
      ids = ids.reshape({-1});
    }
    ids = group_by_sample(ids, in_rows_);
    const Tensor inside = (ids >= 0) & (ids < table_.height());
    const Tensor row =
        ops::floor_divide(ids, in_table_.period()) * in_table_.inner + ids % in_table_.inner;
    local_ids_ = ops::where(inside, row, -1);
    in_rows_.dim = table_.dim;
  }

  Tensor gather() const { return ungroup_samples(pick(x_, local_ids_), in_rows_); }

  Tensor scatter(const Tensor& source, Attrs attrs) const {
    const Tensor rows = group_by_sample(
        ops::broadcast_to(converted(source, x_.dtype()), table_.rows(in_rows_.extent())), in_rows_);
    attrs["axis"] = table_.dim + 1;
    const Tensor result = !along_ && attr<std::string>(attrs, "reduce") == "none"
                              ? overwrite(rows)
                              : apply("Scatter", {x_, for_each_element(local_ids_), rows}, attrs);
    return ungroup_samples(result, in_table_);
  }

 private:
  // A tensor [samples, n] with the dimensions of the table around it, each of size 1.
  Tensor aligned_with_table(const Tensor& each_row) const {
    if (along_) return each_row;
    Shape shape(x_.ndim(), 1);
    std::ranges::copy(each_row.shape(), shape.begin() + table_.dim);
    return each_row.reshape(shape);
  }

  Tensor for_each_element(const Tensor& ids) const {
    const Tensor aligned = aligned_with_table(ids);
    Shape shape = x_.shape();
    shape[table_.dim + 1] = aligned.shape()[table_.dim + 1];
    return ops::broadcast_to(aligned, shape);
  }

  Tensor pick(const Tensor& from, const Tensor& ids) const {
    return apply("Pick", {from, for_each_element(ids)}, {{"axis", table_.dim + 1}});
  }

  // The last writer of a slice is found once, and not for each of its elements.
  Tensor overwrite(const Tensor& rows) const {
    const Shape ids = local_ids_.shape();
    const Tensor order = ops::broadcast_to(iota(rows, ids[1], DType::kFloat64), ids);
    const Shape places = {ids[0], x_.shape()[table_.dim + 1]};
    const Tensor last = apply("ScatterMax", {order, local_ids_},
                              {{"along", true}, {"axis", int64_t{1}}, {"shape", places}});
    const Tensor winners = ops::maximum(last, -1).astype(DType::kInt64);
    return ops::where(aligned_with_table(winners) >= 0, pick(rows, winners), x_);
  }

  bool along_;
  LookupTable table_;
  BatchAxis in_table_;
  BatchAxis in_rows_;  // In the rows that are read or written.
  Tensor x_;
  Tensor local_ids_;  // Among the rows of a sample, or -1 for an id outside the table.
};

}  // namespace

bool is_lookup(const Op& op) {
  return indexes_elements(op) || op.is(IndexedAccess::kGatherSlices) ||
         op.is(IndexedAccess::kScatterSlices);
}

bool looks_up_along_batch(const Ir& ir, const Node& node, const BatchAxes& inputs) {
  if (!is_lookup(*node.op)) return false;
  const Shape& given = ir.type(node.inputs[0]).shape;
  const LookupTable table(node.attrs, given);
  if (inputs[0]) return reshaped(inputs[0], given, table.shape).dim == table.dim;
  if (inputs.size() < 3) return false;
  const int64_t ids_dim = indexes_elements(*node.op) ? table.dim : 0;
  return inputs[1] ? inputs[1].dim == ids_dim : inputs[2] && inputs[2].dim == table.dim;
}

std::optional<SampleLookup> match_sample_lookup(const Ir& ir, const Constants& constants,
                                                const Node& node, const BatchAxes& inputs) {
  const Op& op = *node.op;
  const Types types = ir.types(node.inputs);
  const LookupTable table(node.attrs, types[0].shape);
  if (!has_plain_shapes(types, table, op)) return std::nullopt;
  const BatchAxis known = *std::ranges::find_if(inputs, &BatchAxis::operator bool);
  const BatchAxes in_table = inputs[0]
                                 ? BatchAxes{reshaped(inputs[0], types[0].shape, table.shape)}
                                 : likely_axes(table.dim, table.height(), known.size, known.outer);
  BatchAxes in_ids = {inputs[1]};
  for (int64_t d = 0; !inputs[1] && d < std::ssize(types[1].shape); ++d) {
    for (const BatchAxis& axis : likely_axes(d, types[1].shape[d], known.size, known.outer))
      in_ids.push_back(axis);
  }

  std::optional<SampleLookup> assumed;
  for (const BatchAxis& rows : in_table) {
    for (const BatchAxis& ids : in_ids) {
      if (ids.size != rows.size || (indexes_elements(op) && ids.dim != table.dim)) continue;
      SampleLookup lookup{inputs};
      if (!inputs[0]) lookup.inputs[0] = rows;
      lookup.inputs[1] = ids;
      lookup.output = axis_of_result(node, table, lookup.inputs);
      const std::vector<IndexBounds> bounds = bound_indices(
          ir, constants, node.inputs[1], ids, rows.period(), op.is(kWrapsIds) ? table.height() : 0);
      if (stays_in_sample(bounds, rows)) return lookup;
      if (!assumed && match_offsets(bounds, rows, lookup)) assumed = lookup;
    }
  }
  return assumed;
}

Tensor look_up_by_sample(const Op& op, const Attrs& attrs, const Tensors& inputs,
                         const BatchAxes& axes) {
  const BatchedLookup lookup(op, attrs, inputs, axes);
  if (inputs.size() == 3) return lookup.scatter(inputs[2], attrs);
  if (indexes_elements(op)) return lookup.gather();
  const LookupTable table(attrs, inputs[0].shape());
  const Shape ids = inputs[1].shape();
  Shape shape = table.shape;
  shape.insert(shape.erase(shape.begin() + table.dim), ids.begin(), ids.end());
  return lookup.gather().reshape(shape);
}

}  // namespace shardwright::internal
