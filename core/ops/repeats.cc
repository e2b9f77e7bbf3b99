// Repeating, rolling, reversing and masking the elements of a tensor.
#include <fmt/format.h>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// Repeats dimension `axis` as a whole, or else each of its elements.
Tensor repeated(const Tensor& x, int64_t axis, int64_t count, bool whole) {
  if (checked_count("a count of repeats", count, 0) == 1) return x;
  Shape shape = x.shape();
  const auto added = shape.insert(shape.begin() + axis + (whole ? 0 : 1), 1);
  const Tensor single = x.reshape(shape);
  *added = count;
  const Tensor many = ops::broadcast_to(single, shape);
  shape = x.shape();
  shape[axis] *= count;
  return many.reshape(shape);
}

Tensor tile(const Tensors& inputs, const Attrs& attrs) {
  const auto& reps = attr<Shape>(attrs, "reps");
  Shape shape = inputs[0].shape();
  if (reps.size() > shape.size()) shape.insert(shape.begin(), reps.size() - shape.size(), 1);
  Tensor x = inputs[0].reshape(shape);
  for (int64_t i = 0; i < std::ssize(reps); ++i) {
    x = repeated(x, std::ssize(shape) - std::ssize(reps) + i, reps[i], true);
  }
  return x;
}

Tensor repeat_interleave(const Tensors& inputs, const Attrs& attrs) {
  const bool flat = !attrs.contains("axis");
  const Tensor x = flat ? inputs[0].reshape({-1}) : ops::identity(inputs[0]);
  return repeated(x, flat ? 0 : axis_of(attrs, x.ndim()), attr<int64_t>(attrs, "repeats"), false);
}

Tensor roll(const Tensors& inputs, const Attrs& attrs) {
  const auto& shifts = attr<Shape>(attrs, "shifts");
  const auto& given = attr<Axes>(attrs, "axes");
  const Axes axes = given.empty() ? Axes{0} : given;
  if (shifts.size() != 1 && shifts.size() != axes.size()) {
    throw ValueError(
        fmt::format("it needs one shift, or one for each axis, not {}", shifts.size()));
  }
  Tensor x = given.empty() ? inputs[0].reshape({-1}) : inputs[0];
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = checked_axis(axes[i], x.ndim());
    const int64_t size = x.shape()[axis];
    const int64_t moved = size == 0 ? 0 : (shifts[i % shifts.size()] % size + size) % size;
    if (moved == 0) continue;
    x = ops::concat(
        {ops::narrow(x, axis, size - moved, moved), ops::narrow(x, axis, 0, size - moved)}, axis);
  }
  return x.reshape(inputs[0].shape());
}

void flip_body(Body& body) {
  const Exprs at = body.indices(body.shape(0));
  const std::vector<bool> flipped = chosen_dims(body.get<Axes>("axes"), at.size());
  Exprs from = at;
  for (size_t d = 0; d < at.size(); ++d) {
    if (flipped[d] && body.shape(0)[d] > 1) from[d] = body.integer(body.shape(0)[d] - 1) - at[d];
  }
  body.store(at, body.load(0, from), body.dtype(0));
}

Tensor triangle(const Tensor& x, const Attrs& attrs, bool lower) {
  const Shape shape = x.shape();
  if (shape.size() < 2) {
    throw ValueError(fmt::format("it needs matrices, not the shape {}", to_string(shape)));
  }
  const int64_t rows = shape[shape.size() - 2];
  const Tensor above = iota(x, shape.back()) - iota(x, rows).reshape({rows, 1});
  const auto diagonal = attr<int64_t>(attrs, "diagonal");
  return ops::where(lower ? above <= diagonal : above >= diagonal, x, false);
}

}  // namespace

void declare_repeats(OpList& op) {
  op("Tile")
      .inputs({"x"})
      .doc("Repeats the whole of x along each dimension.")
      .settings("int[] reps")
      .function("tile .tile")
      .moves(Movement::kComposed)
      .composite(tile);
  op("RepeatInterleave")
      .inputs({"x"})
      .doc("Repeats each element along `axis`, or of the flattened x.")
      .settings("int repeats, int axis=None")
      .function("repeat_interleave repeat .repeat_interleave")
      .moves(Movement::kComposed)
      .composite(repeat_interleave);
  op("Roll")
      .inputs({"x"})
      .doc("Moves elements along `axis`, or of the flattened x, around the end.")
      .settings("int[] shifts, int[] axis:axes=None")
      .function("roll .roll")
      .moves(Movement::kComposed)
      .composite(roll);
  op("Flip")
      .inputs({"x"})
      .doc("Reverses the elements along `axis`, by default along all.")
      .settings("int[] axis:axes=None")
      .function("flip .flip")
      .traits(kSameElements)
      .moves(Movement::kFlip)
      .batches(Batching::kAlongAxes)
      .linear_in()
      .body(flip_body)
      .gradient([](const Backward& b) { return apply("Flip", b.grads, b.attrs); });
  for (const bool lower : {true, false}) {
    op(lower ? "Tril" : "Triu")
        .inputs({"x"})
        .doc(fmt::format("Zeroes each matrix {} its diagonal.", lower ? "above" : "below"))
        .settings("int diagonal=0")
        .function(with_methods(lower ? "tril" : "triu"))
        .moves(Movement::kComposed)
        .composite(
            [lower](const Tensors& x, const Attrs& attrs) { return triangle(x[0], attrs, lower); });
  }
}

}  // namespace shardwright::internal
