// Writing by ids, and bags of embeddings. Both are composed of look-ups.
#include <fmt/format.h>

#include <limits>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Sends rows to the places of a table that their ids name.
struct Sender {
  Tensor ids;
  Shape table;
  int64_t axis = 0;
  bool along = false;  // Each id is for one element, and not for a slice.

  // Unless `whole`, there is one number for each id, and the table has only that dimension.
  Tensor send(const char* op, const Tensor& rows, bool whole = true) const {
    const bool all = along || whole;
    return apply(
        op, {rows, ids},
        {{"along", along}, {"axis", all ? axis : 0}, {"shape", all ? table : Shape{table[axis]}}});
  }

  // Sends one number for each id, and gives the result shaped to broadcast against the table.
  Tensor tally(const char* op, const Tensor& numbers, const Tensor& x) const {
    return along ? send(op, numbers) : along_axis(send(op, numbers, false), axis, x);
  }
  Tensor counts(const Tensor& x) const {
    return tally("ScatterAdd", ops::ones_like(ids).astype(DType::kFloat64), x);
  }

  // Of several rows for one place, the last wins. As in PyTorch, each gets that place's gradient.
  Tensor overwrite(const Tensor& x, const Tensor& rows) const {
    const Tensor order = iota(x, ids.shape()[along ? axis : 0], DType::kFloat64);
    const Tensor last =
        send("ScatterMax",
             along ? ops::broadcast_to(along_axis(order, axis, ids), ids.shape()) : order, false);
    const Tensor winners = ops::maximum(last, -1).astype(DType::kInt64);
    Tensor written = apply(along ? "Pick" : "Gather", {rows, winners}, {{"axis", axis}});
    if (is_float(rows.dtype()))
      written = apply("StraightThrough", {written.detach(), send("ScatterAdd", rows)});
    return ops::where((along ? winners : along_axis(winners, axis, x)) >= 0, written, x);
  }

  // All that tie for a place share its gradient evenly. As in PyTorch, an element of x that equals
  // the result counts among them even if it took no part, and its share is then lost.
  Tensor largest(const Tensor& x, const Tensor& rows, bool include_self) const {
    const Tensor found = send("ScatterMax", rows);
    const Tensor y = (include_self ? ops::maximum(x, found) : found).detach();
    const Tensor x_wins = ops::equal(x, y);
    const Tensor row_wins =
        ops::equal(rows, apply(along ? "Pick" : "Gather", {y, ids}, {{"axis", axis}}));
    const Tensor winners = send("ScatterAdd", row_wins.astype(widen(x.dtype()))) + x_wins;
    Tensor sum = send("ScatterAdd", ops::where(row_wins, rows, 0));
    if (include_self) sum = sum + ops::where(x_wins, x, 0);
    const Tensor shared = apply("StraightThrough", {y, sum / ops::maximum(winners, 1)});
    return include_self ? shared : ops::where(counts(x) > 0, shared, x);
  }

  Tensor combine(const Tensor& x, const Tensor& source, const Attrs& attrs) const {
    const std::string& how =
        choice_in(attrs, "reduce", {"none", "sum", "add", "mean", "max", "amax", "min", "amin"});
    const bool include_self = attr<bool>(attrs, "include_self");
    const Tensor rows = converted(source, x.dtype());
    if (how == "none") return overwrite(x, rows);
    if ((how.ends_with("max") || how.ends_with("min")) && !is_float(x.dtype()))
      throw TypeError("only floats can be reduced by their largest or smallest");
    if (how.ends_with("max")) return largest(x, rows, include_self);
    if (how.ends_with("min")) return -largest(-x, -rows, include_self);
    const Tensor sum = (include_self ? x : ops::where(counts(x) > 0, ops::zeros_like(x), x)) +
                       send("ScatterAdd", rows);
    if (how != "mean") return sum;
    const Tensor count = ops::maximum(counts(x) + (include_self ? 1 : 0), 1).astype(x.dtype());
    return is_float(x.dtype()) ? sum / count : ops::floor_divide(sum, count);
  }
};

// As in PyTorch, the source and x may be larger than the index.
Tensor scatter(const Tensors& inputs, const Attrs& attrs) {
  const Tensor& x = inputs[0];
  const int64_t axis = axis_of(attrs, x.ndim());
  Tensor ids = inputs[1];
  require_integer("the index", ids.dtype());
  const Shape shape = ids.shape();
  Tensor source = inputs[2].ndim() == 0 ? ops::broadcast_to(inputs[2], shape) : inputs[2];
  bool fits = ids.ndim() == x.ndim() && source.ndim() == x.ndim();
  for (int64_t d = 0; fits && d < x.ndim(); ++d)
    fits = shape[d] <= source.shape()[d] && (d == axis || shape[d] <= x.shape()[d]);
  if (!fits) {
    throw ValueError(fmt::format(
        "x, the index and the source have shapes {}, {} and {}. They must have as many dimensions, "
        "and the index must fit within the source and, but for `axis`, within x.",
        to_string(x.shape()), to_string(shape), to_string(source.shape())));
  }
  for (int64_t d = 0; d < x.ndim(); ++d) {
    if (shape[d] < source.shape()[d]) source = ops::narrow(source, d, 0, shape[d]);
    if (d == axis || shape[d] == x.shape()[d]) continue;
    source = placed(source, d, 0, x.shape()[d]);
    ids = placed(converted(ids, DType::kInt64), d, 0, x.shape()[d], 1, int64_t{-1});
  }
  return Sender{ids, x.shape(), axis, true}.combine(x, source, attrs);
}

Tensor scatter_slices(const Tensors& inputs, const Attrs& attrs) {
  const Tensor& x = inputs[0];
  const int64_t axis = axis_of(attrs, x.ndim());
  require_integer("the index", inputs[1].dtype());
  if (inputs[1].ndim() != 1) throw ValueError("the index must have one dimension");
  Shape rows = x.shape();
  rows[axis] = inputs[1].shape()[0];
  return Sender{inputs[1], x.shape(), axis}.combine(x, ops::broadcast_to(inputs[2], rows), attrs);
}

// The rows that a bag's ids name, with their weights, and which of them count.
struct Members {
  Members(const Tensor& table, const Tensor& ids, const Tensor& weights, const Attrs& attrs)
      : mode(choice_in(attrs, "mode", {"mean", "sum", "max"})), rows(ops::gather(table, ids)) {
    require_float("the table", table.dtype());
    if (table.ndim() != 2 || ids.ndim() == 0)
      throw ValueError("the table must be [rows, width], and the ids not a scalar");
    if (weights && (mode != "sum" || weights.shape() != ids.shape()))
      throw ValueError("per_sample_weights need the mode 'sum', and the shape of the ids");
    if (weights) rows = rows * ops::expand_dims(converted(weights, rows.dtype()), -1);
    if (!attrs.contains("padding_idx")) return;
    const auto padding = attr<int64_t>(attrs, "padding_idx");
    counted = ops::not_equal(ids, padding < 0 ? padding + table.shape()[0] : padding);
  }

  std::string mode;
  Tensor rows;
  Tensor counted;  // None if all do.
};

Tensor first_largest(const Tensor& rows) {
  const Tensor winners = rows.argmax(-2, true);
  return ops::squeeze(ops::gather_elements(rows, winners, -2), {-2});
}

Tensor bags(const Tensors& x, const Attrs& attrs) {
  const Members m(x[0], x[1], x.size() > 2 ? x[2] : Tensor(), attrs);
  if (!m.counted)
    return m.mode == "max"   ? first_largest(m.rows)
           : m.mode == "sum" ? m.rows.sum({-2})
                             : m.rows.mean({-2});
  const Tensor counted = ops::expand_dims(m.counted, -1);
  if (m.mode == "max")
    return ops::where(counted.any({-2}), first_largest(ops::where(counted, m.rows, -kInfinity)), 0);
  const Tensor sum = ops::where(counted, m.rows, 0).sum({-2});
  return m.mode == "sum" ? sum : sum / ops::maximum(counted.sum({-2}), 1).astype(sum.dtype());
}

// Of equal elements in a bag, the first gets the gradient. An empty bag gives zeros.
Tensor first_largest_in_bags(const Sender& sender, const Tensor& rows) {
  const Tensor largest = sender.send("ScatterMax", rows.detach());
  const Tensor wins =
      (rows >= apply("Gather", {largest, sender.ids}, {{"axis", int64_t{0}}})) | ops::isnan(rows);
  const Tensor order = ops::expand_dims(iota(rows, rows.shape()[0], DType::kFloat64), 1);
  const Tensor first = -sender.send("ScatterMax", ops::where(wins, -order, -kInfinity));
  const Tensor winners = ops::where(ops::isinf(first), -1, first).astype(DType::kInt64);
  return apply("Pick", {rows, winners}, {{"axis", int64_t{0}}});
}

Tensor ragged_bags(const Tensors& x, const Attrs& attrs) {
  const Members m(x[0], x[1], x.size() > 3 ? x[3] : Tensor(), attrs);
  require_integer("the offsets", x[2].dtype());
  if (x[1].ndim() != 1 || x[2].ndim() != 1)
    throw ValueError("the ids and the offsets must each have one dimension");
  const int64_t count = x[2].shape()[0] - (attr<bool>(attrs, "include_last_offset") ? 1 : 0);
  const Tensor begun = Sender{x[2], x[1].shape()}.counts(x[1]);
  Tensor bag = ops::cumsum(begun.astype(DType::kInt64), 0) - 1;
  if (m.counted) bag = ops::where(m.counted, bag, -1);
  const Sender sender{bag, {count, x[0].shape()[1]}};
  if (m.mode == "max") return first_largest_in_bags(sender, m.rows);
  const Tensor sum = sender.send("ScatterAdd", m.rows);
  return m.mode == "sum" ? sum : sum / ops::maximum(sender.counts(sum), 1).astype(sum.dtype());
}

Ids into_the_table(const Types& x, const Attrs& attrs) {
  return {1, 0, x[0].shape[attrs.contains("axis") ? axis_of(attrs, x[0].shape.size()) : 0]};
}

}  // namespace

void declare_scatters(OpList& op) {
  const auto declare = [&](const char* name, const char* doc) -> Op& {
    return op(name)
        .inputs({"x", "index", "source"})
        .doc(doc)
        .settings("int axis, str reduce='none', bool include_self=True")
        .takes_ids(into_the_table);
  };
  const std::string inputs = "Tensor x, int axis, Tensor index, Operand source";
  declare("Scatter",
          "PyTorch's scatter: for axis 1, out[i, index[i, j]] = source[i, j]. Of several for one "
          "place the last wins, unless `reduce` is 'sum', 'mean', 'max' or 'min'.")
      .function(with_methods("scatter scatter_reduce"),
                inputs + ", str reduce='none', bool include_self=True")
      .function(with_methods("scatter_add"), inputs + ", str reduce='sum'")
      .indexes(IndexedAccess::kScatterElements)
      .composite(scatter);
  declare("ScatterSlices", "Scatter for whole slices: for axis 0, out[index[i]] = source[i].")
      .function(with_methods("index_copy index_reduce"),
                inputs + ", str reduce='none', bool include_self=True")
      .function(with_methods("index_add"), inputs + ", str reduce='sum'")
      .indexes(IndexedAccess::kScatterSlices)
      .composite(scatter_slices);
  op("EmbeddingBag")
      .inputs({"table", "ids", "per_sample_weights?"})
      .doc("The 'mean', 'sum' or 'max' of the table's rows that each row of ids[..., bag] names.")
      .settings("str mode='mean', int padding_idx=None")
      .function("embedding_bag",
                "Tensor ids, Tensor table, str mode='mean', Tensor per_sample_weights=None, int "
                "padding_idx=None")
      .traits(kLookup | kTakesWeights)
      .takes_ids(into_the_table)
      .composite(bags);
  op("RaggedEmbeddingBag")
      .inputs({"table", "ids", "offsets", "per_sample_weights?"})
      .doc(
          "EmbeddingBag for bags that lie end to end in ids[n], each from its offset on. An empty "
          "bag gives zeros.")
      .settings("str mode='mean', bool include_last_offset=False, int padding_idx=None")
      .function("embedding_bag",
                "Tensor ids, Tensor table, Tensor offsets, str mode='mean', Tensor "
                "per_sample_weights=None, bool include_last_offset=False, int padding_idx=None")
      .traits(kLookup | kTakesWeights)
      .takes_ids(into_the_table)
      .composite(ragged_bags);
}

}  // namespace shardwright::internal
