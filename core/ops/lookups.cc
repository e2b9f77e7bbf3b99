// Reading and adding to a table by ids. Each body is a sum over a mask, which is what makes a cut
// table give a partial result. Their expansions touch only the rows that the ids name.
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// The subscripts of a table and of the rows looked up in it, and whether the two meet.
struct Lookup {
  Lookup(Body& body, const Shape& table_shape) {
    require_integer("the ids", body.dtype(1));
    const int64_t axis = checked_axis(body.get<int64_t>("axis"), table_shape.size());
    table = body.indices(table_shape);
    ids = body.indices(body.shape(1));
    row = table[axis];
    rows = table;
    rows.insert(rows.erase(rows.begin() + axis), ids.begin(), ids.end());
    const Expr id = body.load(1, ids);
    matches = binary(Code::kEqual, id, body.position(row));
  }

  Exprs table;
  Exprs ids;
  Exprs rows;
  Expr row;
  Expr matches;
};

Expr masked_sum(Body& body, const Lookup& lookup, const Exprs& from, const Exprs& over) {
  const Expr element = body.load(0, from);
  return body.reduce(Combiner::kSum, select(lookup.matches, element, like(element, 0)), over);
}

}  // namespace

void declare_lookups(OpList& op) {
  op("Gather")
      .inputs({"table", "ids"})
      .traits(kLookup | kContraction)
      .body([](Body& body) {
        require_float("the table", body.dtype(0));
        const Lookup lookup(body, body.shape(0));
        body.store(lookup.rows, masked_sum(body, lookup, lookup.table, {lookup.row}),
                   body.dtype(0));
      })
      .gradient([](const Backward& b) {
        Attrs attrs = b.attrs;
        attrs["shape"] = b.x().shape();
        return Tensors{apply("ScatterAdd", {b.dy(), b.inputs[1]}, attrs), Tensor()};
      });

  op("ScatterAdd").inputs({"rows", "ids"}).traits(kLookup).body([](Body& body) {
    const Lookup lookup(body, body.get<Shape>("shape"));
    body.store(lookup.table, masked_sum(body, lookup, lookup.rows, lookup.ids), body.dtype(0));
  });
}

}  // namespace shardwright::internal
