// Views that keep every element: reshape, transpose and broadcast.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "core/ops/families.h"
#include "core/rule.h"

namespace shardwright::internal {
namespace {

Types reshape_types(const Types& inputs, const Attrs& attrs) {
  const auto& wanted = attr<Shape>(attrs, "shape");
  const int64_t count = element_count(inputs[0].shape);
  Shape shape = wanted;
  const auto open = std::find(shape.begin(), shape.end(), -1);
  if (open != shape.end()) *open = 1;
  check_shape(shape, count == 0 ? 0 : 1);
  if (open != shape.end() && count > 0) *open = count / element_count(shape);
  if (element_count(shape) != count) {
    throw ValueError(fmt::format("the {} elements of shape {} do not fill the shape {}", count,
                                 to_string(inputs[0].shape), to_string(wanted)));
  }
  return {{inputs[0].dtype, shape}};
}

// One side of a reshape, as its dimensions are given indices from the outermost in.
struct Side {
  explicit Side(const Shape& shape) : shape(shape), dims(shape.size()), left(size(0)) {}

  int64_t size(size_t d) const { return d < shape.size() ? shape[d] : 0; }
  bool done() const { return dim == shape.size(); }

  void take(int index, int64_t extent) {
    dims[dim].push_back(index);
    taken *= extent;
    left /= extent;
    if (left == 1) left = size(++dim);
  }

  const Shape& shape;
  Rule::Dims dims;
  size_t dim = 0;
  int64_t left;       // Of the current dimension.
  int64_t taken = 1;  // Of the whole tensor.
};

// Both shapes are products of their common factors, which can be cut. Where they share none, as
// inside [6, 4] and [4, 6], each side has indices of its own, which cannot.
Rule reshape_rule(const Types& inputs, const Types& outputs) {
  Rule rule;
  Side from(inputs[0].shape);
  Side to(outputs[0].shape);
  while (!from.done() || !to.done()) {
    const int64_t common = std::gcd(from.left, to.left);
    if (from.taken == to.taken && !from.done() && !to.done() &&
        (common > 1 || from.left == to.left)) {
      const int index = rule.add(common);
      from.take(index, common);
      to.take(index, common);
      continue;
    }
    const bool from_first =
        to.done() || from.left == 1 || (!from.done() && to.left != 1 && from.taken <= to.taken);
    Side& side = from_first ? from : to;
    side.take(rule.add(side.left, false), side.left);
  }
  rule.inputs = {from.dims};
  rule.outputs = {to.dims};
  return rule;
}

std::vector<int64_t> checked_order(const Attrs& attrs, size_t ndim) {
  std::vector<int64_t> order = attr<Shape>(attrs, "order");
  std::vector<int64_t> reversed(ndim);
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  if (order.empty()) return reversed;
  for (int64_t& axis : order) axis = checked_axis(axis, ndim);
  if (!std::is_permutation(order.begin(), order.end(), reversed.begin(), reversed.end())) {
    throw ValueError(fmt::format("the order {} must name each of the {} dimensions once",
                                 to_string(order), ndim));
  }
  return order;
}

}  // namespace

void declare_shapes(OpList& op) {
  op("Identity")
      .inputs({"x"})
      .traits(kFree)
      .linear_in()
      .body(elementwise(Gives::kSame, [](const Exprs& x) { return x[0]; }))
      .gradient([](const Backward& b) { return b.grads; });

  op("Reshape")
      .inputs({"x"})
      .traits(kFree)
      .linear_in()
      .stated(reshape_types, reshape_rule)
      .gradient([](const Backward& b) { return Tensors{b.dy().reshape(b.x().shape())}; });

  op("Transpose")
      .inputs({"x"})
      .traits(kFree)
      .linear_in()
      .body([](Body& body) {
        const std::vector<int64_t> order = checked_order(body.attrs(), body.shape(0).size());
        Exprs from(order.size());
        Exprs to;
        for (int64_t dim : order) to.push_back(from[dim] = body.index(body.shape(0)[dim]));
        body.store(to, body.load(0, from), body.dtype(0));
      })
      .gradient([](const Backward& b) {
        const std::vector<int64_t> order = checked_order(b.attrs, b.x().ndim());
        std::vector<int64_t> inverse(order.size());
        for (int64_t d = 0; d < std::ssize(order); ++d) inverse[order[d]] = d;
        return Tensors{b.dy().transpose(inverse)};
      });

  op("BroadcastTo")
      .inputs({"x"})
      .traits(kFree)
      .body([](Body& body) {
        const auto& shape = body.get<Shape>("shape");
        if (broadcast_shape({body.shape(0), shape}) != shape) {
          throw ValueError(fmt::format("the shape {} does not broadcast to {}",
                                       to_string(body.shape(0)), to_string(shape)));
        }
        const Exprs at = body.indices(shape);
        body.store(at, body.load_broadcast(0, at), body.dtype(0));
      })
      .gradient([](const Backward& b) { return Tensors{unbroadcast(b.dy(), b.x())}; });
}

}  // namespace shardwright::internal
