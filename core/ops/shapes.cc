// Views that keep every element: reshape, transpose and broadcast.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "core/op/rule.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

Types reshape_types(const Types& inputs, const Attrs& attrs) {
  const auto& wanted = attr<Shape>(attrs, "shape");
  const int64_t count = element_count(inputs[0].shape);
  Shape shape = wanted;
  const auto inferred = std::find(shape.begin(), shape.end(), -1);
  if (inferred != shape.end()) *inferred = 1;
  check_shape(shape, count == 0 ? 0 : 1);
  if (inferred != shape.end() && element_count(shape) > 0) *inferred = count / element_count(shape);
  if (element_count(shape) != count) {
    throw ValueError(fmt::format("the {} elements of shape {} do not fill the shape {}", count,
                                 to_string(inputs[0].shape), to_string(wanted)));
  }
  return {{inputs[0].dtype, shape}};
}

// One side of a reshape, as its dimensions are given indices from the outermost in.
struct ReshapeSide {
  explicit ReshapeSide(const Shape& shape) : shape(shape), dims(shape.size()), left(size(0)) {}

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
  int64_t left;       // The factor of the current dimension that has no index yet.
  int64_t taken = 1;  // The product of the extents given out so far.
};

// Both shapes are products of their common factors, which can be sharded. Where they share none, as
// inside [6, 4] and [4, 6], each side has indices of its own, which cannot.
Rule reshape_rule(const Types& inputs, const Types& outputs) {
  Rule rule;
  if (inputs[0].bytes() == 0) {
    rule.inputs = rule.outputs = {{}};
    for (int64_t size : inputs[0].shape) rule.inputs[0].push_back({rule.add(size, false)});
    for (int64_t size : outputs[0].shape) rule.outputs[0].push_back({rule.add(size, false)});
    return rule;
  }
  ReshapeSide from(inputs[0].shape);
  ReshapeSide to(outputs[0].shape);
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
    ReshapeSide& side = from_first ? from : to;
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

Tensor flatten(const Tensors& x, const Attrs& attrs) {
  Shape shape = x[0].ndim() == 0 ? Shape{1} : x[0].shape();
  const auto first = shape.begin() + checked_axis(attr<int64_t>(attrs, "start_dim"), shape.size());
  const auto last = shape.begin() + checked_axis(attr<int64_t>(attrs, "end_dim"), shape.size());
  if (first > last) throw ValueError("start_dim must not come after end_dim");
  *last = element_count(Shape(first, last + 1));
  shape.erase(first, last);
  return x[0].reshape(shape);
}

Tensor squeeze(const Tensors& x, const Attrs& attrs) {
  const Shape from = x[0].shape();
  const std::vector<bool> chosen = chosen_dims(attr<Axes>(attrs, "axes"), from.size());
  Shape shape;
  for (size_t d = 0; d < from.size(); ++d) {
    if (!chosen[d] || from[d] != 1) shape.push_back(from[d]);
  }
  return x[0].reshape(shape);
}

Tensor expand_dims(const Tensors& x, const Attrs& attrs) {
  Shape shape = x[0].shape();
  shape.insert(shape.begin() + axis_of(attrs, shape.size() + 1), 1);
  return x[0].reshape(shape);
}

Tensor swap_axes(const Tensors& x, const Attrs& attrs) {
  Axes order(x[0].ndim());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[checked_axis(attr<int64_t>(attrs, "dim0"), order.size())],
            order[checked_axis(attr<int64_t>(attrs, "dim1"), order.size())]);
  return x[0].transpose(order);
}

void transpose_body(Body& body) {
  const std::vector<int64_t> order = checked_order(body.attrs(), body.shape(0).size());
  Exprs from(order.size());
  Exprs to;
  for (int64_t dim : order) to.push_back(from[dim] = body.index(body.shape(0)[dim]));
  body.store(to, body.load(0, from), body.dtype(0));
}

Tensor transpose_gradient(const Backward& b) {
  const std::vector<int64_t> order = checked_order(b.attrs, b.x().ndim());
  std::vector<int64_t> inverse(order.size());
  for (int64_t d = 0; d < std::ssize(order); ++d) inverse[order[d]] = d;
  return b.dy().transpose(inverse);
}

void broadcast_body(Body& body) {
  const Shape& from = body.shape(0);
  Shape shape = body.get<Shape>("shape");
  for (size_t back = 1; back <= std::min(shape.size(), from.size()); ++back) {
    if (shape[shape.size() - back] == -1) shape[shape.size() - back] = from[from.size() - back];
  }
  check_shape(shape, 0);
  if (broadcast_shape({from, shape}) != shape) {
    throw ValueError(
        fmt::format("the shape {} does not broadcast to {}", to_string(from), to_string(shape)));
  }
  const Exprs at = body.indices(shape);
  body.store(at, body.load_broadcast(0, at), body.dtype(0));
}

}  // namespace

void declare_shapes(OpList& op) {
  const auto view = [&](const char* name, const char* doc, const char* settings) -> Op& {
    return op(name).inputs({"x"}).doc(doc).settings(settings).traits(kFree | kSameElements);
  };
  view("Identity", "x. Mark one to say how a tensor is sharded, or on which stage.", "")
      .function("identity .clone .contiguous .__pos__")
      .moves(Movement::kIdentity)
      .batches(Batching::kElementwise)
      .linear_in()
      .eliminates(its_input)
      .body(elementwise(Gives::kSame, [](const Exprs& x) { return x[0]; }))
      .gradient([](const Backward& b) { return b.dy(); });
  view("Reshape", "The same elements in row-major order, in another shape. One size may be -1.",
       "int[] shape")
      .function("reshape .reshape .view")
      .traits(kKeepsOrder)
      .moves(Movement::kReshape)
      .batches(Batching::kReshape)
      .linear_in()
      .eliminates(its_input)
      .stated(reshape_types, reshape_rule)
      .gradient([](const Backward& b) { return b.dy().reshape(b.x().shape()); });
  view("Flatten", "Joins the dimensions from start_dim to end_dim.",
       "int start_dim=1, int end_dim=-1")
      .function("flatten .flatten", "Tensor x, int start_dim=0, int end_dim=-1")
      .traits(kKeepsOrder)
      .moves(Movement::kComposed)
      .composite(flatten);
  view("Squeeze", "Drops the dimensions of size 1, or those of them in `axis`.",
       "int[] axis:axes=None")
      .function("squeeze .squeeze")
      .traits(kKeepsOrder)
      .moves(Movement::kComposed)
      .composite(squeeze);
  view("ExpandDims", "Adds a dimension of size 1.", "int axis")
      .function(with_methods("expand_dims unsqueeze"))
      .traits(kKeepsOrder)
      .moves(Movement::kComposed)
      .composite(expand_dims);
  view("SwapAxes",
       "Swaps two dimensions. `transpose` with two separate integers does, as in PyTorch.",
       "int dim0, int dim1")
      .function(with_methods("swapaxes transpose"))
      .moves(Movement::kComposed)
      .composite(swap_axes);
  view("Transpose", "Dimension i of the result is dimension axes[i]. By default they are reversed.",
       "int[] axes:order=None")
      .function(with_methods("transpose permute"))
      .moves(Movement::kTranspose)
      .batches(Batching::kTranspose)
      .linear_in()
      .eliminates([](const Types& x, const Attrs& attrs) {
        const std::vector<int64_t> order = checked_order(attrs, x[0].shape.size());
        return std::is_sorted(order.begin(), order.end()) ? 0 : -1;
      })
      .body(transpose_body)
      .gradient(transpose_gradient);
  view("BroadcastTo", "Repeats x to fill a shape, in which -1 keeps a size.", "int[] shape")
      .function("broadcast_to .broadcast_to .expand")
      .moves(Movement::kBroadcast)
      .batches(Batching::kBroadcast)
      .eliminates(its_input)
      .body(broadcast_body)
      .gradient([](const Backward& b) { return unbroadcast(b.dy(), b.x()); });
}

}  // namespace shardwright::internal
