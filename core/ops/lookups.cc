// Reading and adding to a table by ids. Each body is a sum over a mask, which is what makes a
// sharded table give a partial result. Their expansions touch only the rows that the ids name.
#include <fmt/format.h>

#include <utility>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// The subscripts of a table and of the rows looked up in it, and whether the two meet.
struct LookupSubscripts {
  // If "along", the ids have the table's dimensions, and each picks one element and not a slice.
  LookupSubscripts(Body& body, const Shape& table_shape) {
    require_integer("the ids", body.dtype(1));
    const int64_t axis = axis_of(body.attrs(), table_shape.size());
    table = body.indices(table_shape);
    const bool along = body.get<bool>("along");
    ids = body.indices(along ? Shape{body.shape(1)[axis]} : body.shape(1));
    row = table[axis];
    rows = table;
    rows.insert(rows.erase(rows.begin() + axis), ids.begin(), ids.end());
    const Expr id = cast(body.load(1, along ? rows : ids), DType::kInt64);
    matches = binary(Code::kEqual, id, body.position(row));
  }

  Exprs table;
  Exprs ids;
  Exprs rows;
  Expr row;
  Expr matches;
};

Expr reduce_matches(Body& body, Combiner combiner, const LookupSubscripts& lookup,
                    const Exprs& from, const Exprs& over) {
  const Expr element = body.load(0, from);
  const Expr none = combiner == Combiner::kSum ? like(element, 0)
                                               : body.add(identity_of(combiner, element.type()));
  return body.reduce(combiner, select(lookup.matches, element, none), over);
}

void gather_body(Body& body) {
  const LookupSubscripts lookup(body, body.shape(0));
  body.store(lookup.rows, reduce_matches(body, Combiner::kSum, lookup, lookup.table, {lookup.row}),
             body.dtype(0));
}

// For each row of a scatter, what `table` has where it went.
Tensor looked_up(const Backward& b, const Tensor& table) {
  return apply(attr<bool>(b.attrs, "along") ? "Pick" : "Gather", {table, b.inputs[1]},
               {{"axis", attr<int64_t>(b.attrs, "axis")}});
}

// Rows that tie for the maximum share its gradient.
Tensor scatter_max_gradient(const Backward& b) {
  const Tensor wins = ops::equal(b.x(), looked_up(b, b.y()));
  const Tensor ties = apply("ScatterAdd", {wins.astype(b.x().dtype()), b.inputs[1]}, b.attrs);
  return ops::where(wins, looked_up(b, b.dy() / ops::maximum(ties, 1)), 0);
}

// Look-ups of the row "padding_idx" give it no gradient, since a scatter skips an id of -1.
Tensor gather_gradient(const Backward& b) {
  Attrs attrs = b.attrs;
  attrs["shape"] = b.x().shape();
  Tensor ids = b.inputs[1];
  if (attrs.erase("padding_idx") > 0)
    ids = ops::where(ops::equal(ids, attr<int64_t>(b.attrs, "padding_idx")), -1, ids);
  return apply("ScatterAdd", {b.dy(), ids}, attrs);
}

int64_t height_of(const Types& inputs, const Attrs& attrs) {
  const Shape& shape = inputs[0].shape;
  return attrs.contains("axis") ? shape[axis_of(attrs, shape.size())] : element_count(shape);
}

Ids from_zero(const Types& x, const Attrs& attrs) { return {1, 0, height_of(x, attrs)}; }
Ids from_both_ends(const Types& x, const Attrs& attrs) {
  return {1, -height_of(x, attrs), height_of(x, attrs)};
}

void wrap_body(Body& body) {
  require_integer("the indices", body.dtype(0));
  const Exprs at = body.indices(body.shape(0));
  const Expr size = body.integer(checked_count("size", body.get<int64_t>("size"), 0));
  const Expr given = cast(body.load(0, at), DType::kInt64);
  const Expr index = select(given < body.integer(0), given + size, given);
  const Expr outside = body.integer(-1);
  body.store(at, select(index < size, binary(Code::kMax, index, outside), outside), DType::kInt64);
}

Tensor take(const Tensors& x, const Attrs& attrs) {
  const Tensor table = attrs.contains("axis") ? x[0] : x[0].reshape({-1});
  const int64_t axis = attrs.contains("axis") ? axis_of(attrs, table.ndim()) : 0;
  return ops::gather(table, ops::WrapIndices(table.shape()[axis])(x[1]), axis);
}

int64_t shared_axis(const Tensors& x, const Attrs& attrs) {
  if (x[0].ndim() != x[1].ndim()) {
    throw ValueError(fmt::format("the shapes {} and {} must have as many dimensions",
                                 to_string(x[0].shape()), to_string(x[1].shape())));
  }
  return axis_of(attrs, x[0].ndim());
}

Tensor gather_elements(const Tensors& inputs, const Attrs& attrs) {
  const int64_t axis = shared_axis(inputs, attrs);
  const Shape wanted = inputs[1].shape();
  Tensor x = inputs[0];
  for (int64_t d = 0; d < x.ndim(); ++d) {
    if (d != axis && wanted[d] != x.shape()[d]) x = ops::narrow(x, d, 0, wanted[d]);
  }
  return apply("Pick", {x, inputs[1]}, {{"axis", axis}});
}

Tensor take_along_axis(const Tensors& x, const Attrs& attrs) {
  const int64_t axis = shared_axis(x, attrs);
  Shape table = x[0].shape();
  Shape ids = x[1].shape();
  const int64_t height = std::exchange(table[axis], 1);
  ids = table = broadcast_shape({table, ids});
  table[axis] = height;
  return apply(
      "Pick",
      {ops::broadcast_to(x[0], table), ops::broadcast_to(ops::WrapIndices(height)(x[1]), ids)},
      {{"axis", axis}});
}

Tensor one_hot(const Tensors& x, const Attrs& attrs) {
  require_integer("the ids", x[0].dtype());
  const int64_t classes = checked_count("num_classes", attr<int64_t>(attrs, "num_classes"), 1);
  return ops::equal(ops::expand_dims(x[0], -1), iota(x[0], classes)).astype(DType::kInt64);
}

}  // namespace

void declare_lookups(OpList& op) {
  const auto lookup = [&](const char* name, bool along) -> Op& {
    return op(name)
        .inputs({"table", "ids"})
        .attr("along", along)
        .traits(kLookup | kContraction)
        .body(gather_body)
        .gradient(gather_gradient);
  };
  lookup("Gather", false)
      .doc("The slices of the table along `axis` that the ids name, counted from 0.")
      .settings("int axis=0")
      .function("gather .gather")
      .function("embedding", "Tensor ids, Tensor table")
      .function("index_select .index_select", "Tensor x:table, int axis, Tensor index:ids")
      .traits(kTakesWeights)
      .indexes(IndexedAccess::kGatherSlices)
      .batches(Batching::kGather)
      .takes_ids(from_zero);
  lookup("Pick", true).batches(Batching::kAlongAxis);
  const auto scatter = [&](const char* name, Combiner combiner) -> Op& {
    return op(name)
        .inputs({"rows", "ids"})
        .attr("along", false)
        .traits(kLookup)
        .body([combiner](Body& body) {
          const LookupSubscripts meeting(body, body.get<Shape>("shape"));
          body.store(meeting.table,
                     reduce_matches(body, combiner, meeting, meeting.rows, meeting.ids),
                     body.dtype(0));
        });
  };
  scatter("ScatterAdd", Combiner::kSum)
      .indexes(IndexedAccess::kSumRows)
      .gradient([](const Backward& b) { return looked_up(b, b.dy()); });
  scatter("ScatterMax", Combiner::kMax).gradient(scatter_max_gradient);
  op("Take")
      .inputs({"x", "indices"})
      .doc("Gather, where negative indices count from the end. With no axis, x is flattened.")
      .settings("int axis=None")
      .function("take .take")
      .traits(kWrapsIds | kTakesWeights)
      .indexes(IndexedAccess::kGatherSlices)
      .takes_ids(from_both_ends)
      .composite(take);
  op("GatherD")
      .inputs({"x", "index"})
      .doc("PyTorch's gather: for axis 1, out[i, j] = x[i, index[i, j]].")
      .settings("int axis")
      .function("gather .gather", "Tensor x, int axis, Tensor index")
      .function("gather_elements", "Tensor x, int axis, Tensor index")
      .indexes(IndexedAccess::kGatherElements)
      .takes_ids(from_zero)
      .composite(gather_elements);
  op("TakeAlongAxis")
      .inputs({"x", "indices"})
      .doc("GatherD, where the other dimensions broadcast and negative indices count from the end.")
      .settings("int axis=-1")
      .function(with_methods("take_along_axis take_along_dim"))
      .traits(kWrapsIds)
      .indexes(IndexedAccess::kGatherElements)
      .takes_ids(from_both_ends)
      .composite(take_along_axis);
  op("WrapIndices")
      .inputs({"indices"})
      .doc(
          "Indices into `size` elements, counted from 0, or -1 for one that is outside. Indexing "
          "by a tensor makes one.")
      .settings("int size")
      .computes(Arithmetic::kWrapIndex)
      .batches(Batching::kElementwise)
      .takes_ids([](const Types&, const Attrs& attrs) {
        return Ids{0, -attr<int64_t>(attrs, "size"), attr<int64_t>(attrs, "size")};
      })
      .body(wrap_body);
  op("OneHot")
      .inputs({"ids"})
      .doc("int64 rows of num_classes, with a 1 at each id.")
      .settings("int num_classes")
      .function("one_hot")
      .takes_ids([](const Types&, const Attrs& attrs) {
        return Ids{0, 0, attr<int64_t>(attrs, "num_classes")};
      })
      .composite(one_hot);
}

}  // namespace shardwright::internal
