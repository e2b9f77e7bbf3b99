// Taking a part of a dimension, and putting one back. That dimension cannot be sharded.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

int64_t start_of(const Attrs& attrs, int64_t size) {
  const auto start = attr<int64_t>(attrs, "start");
  return start < 0 ? start + size : start;
}

void narrow_body(Body& body) {
  Shape shape = body.shape(0);
  const int64_t axis = axis_of(body.attrs(), shape.size());
  const int64_t size = shape[axis];
  const int64_t start = start_of(body.attrs(), size);
  const auto length = body.get<int64_t>("length");
  const int64_t step = checked_count("step", body.get<int64_t>("step"), 1);
  if (start < 0 || start > size || length < 0 || length > (size - start + step - 1) / step) {
    throw ValueError(fmt::format("{} elements from {} on do not lie within dimension {} of {}",
                                 length, body.get<int64_t>("start"), axis, to_string(shape)));
  }
  shape[axis] = length;
  const Exprs at = body.indices(shape);
  Exprs from = at;
  if (length < size) {
    from[axis] = (step == 1 ? at[axis] : at[axis] * body.integer(step)) + body.integer(start);
  }
  body.store(at, body.load(0, from), body.dtype(0));
}

Tensor narrow_gradient(const Backward& b) {
  const int64_t axis = axis_of(b.attrs, b.x().ndim());
  const int64_t size = b.x().shape()[axis];
  if (b.dy().shape()[axis] == size) return b.dy();
  return placed(b.dy(), axis, start_of(b.attrs, size), size, attr<int64_t>(b.attrs, "step"));
}

// It loads the nearest element where it has none, so that the load is always in bounds.
void place_body(Body& body) {
  Shape shape = body.shape(0);
  const int64_t axis = axis_of(body.attrs(), shape.size());
  const int64_t last = std::exchange(shape[axis], body.get<int64_t>("size")) - 1;
  const Exprs at = body.indices(shape);
  const Expr fill = body.number(number_in(body.attrs(), "fill"), body.dtype(0));
  if (last < 0) return body.store(at, fill, body.dtype(0));
  const Expr step = body.integer(body.get<int64_t>("step"));
  const bool dense = body.get<int64_t>("step") == 1;
  const Expr offset = at[axis] - body.integer(body.get<int64_t>("start"));
  const Expr after = binary(Code::kMax, offset, body.integer(0));
  Exprs from = at;
  from[axis] = last == 0 ? body.integer(0)
                         : binary(Code::kMin, dense ? after : after / step, body.integer(last));
  const Expr element = body.load(0, from);
  if (!dense) {
    const Expr inside = binary(Code::kEqual, from[axis] * step, offset);
    return body.store(at, select(inside, element, fill), body.dtype(0));
  }
  // A kernel is split where an index is compared with a constant, so each piece is a plain copy.
  const int64_t start = body.get<int64_t>("start");
  const Expr from_start = select(at[axis] < body.integer(start + last + 1), element, fill);
  body.store(at, select(at[axis] < body.integer(start), fill, from_start), body.dtype(0));
}

// Slices one dimension as Python slices a list.
Tensor sliced(const Tensor& x, int64_t axis, int64_t begin, int64_t end, int64_t stride) {
  if (stride == 0) throw ValueError("the step of a slice must not be 0");
  const int64_t size = x.shape()[axis];
  const int64_t before = stride < 0 ? 1 : 0;
  const auto bounded = [&](int64_t place) {
    return std::clamp(place < 0 ? place + size : place, -before, size - before);
  };
  const int64_t step = std::abs(std::clamp(stride, -size - 1, size + 1));
  const int64_t first = bounded(begin);
  const int64_t span = stride < 0 ? first - bounded(end) : bounded(end) - first;
  const int64_t length = std::max<int64_t>((span + step - 1) / step, 0);
  if (length <= 1) return length == size ? x : strided(x, axis, length * first, length, 1);
  const int64_t lowest = stride < 0 ? first - (length - 1) * step : first;
  const Tensor part = length == size ? x : strided(x, axis, lowest, length, step);
  return stride < 0 ? ops::flip(part, {axis}) : part;
}

Tensor strided_slice(const Tensors& inputs, const Attrs& attrs) {
  const auto& begin = attr<Shape>(attrs, "begin");
  const auto& end = attr<Shape>(attrs, "end");
  const auto& strides = attr<Shape>(attrs, "strides");
  Tensor x = ops::identity(inputs[0]);
  if (std::ssize(begin) > x.ndim() || end.size() != begin.size() ||
      (!strides.empty() && strides.size() != begin.size())) {
    throw ValueError(fmt::format(
        "begin, end and strides must be equally long, with at most the {} entries of the shape {}",
        x.ndim(), to_string(x.shape())));
  }
  for (int64_t d = 0; d < std::ssize(begin); ++d) {
    x = sliced(x, d, begin[d], end[d], strides.empty() ? 1 : strides[d]);
  }
  return x;
}

}  // namespace

void declare_slices(OpList& op) {
  op("Narrow")
      .inputs({"x"})
      .doc("`length` elements along `axis`, from `start` on.")
      .settings("int axis, int start, int length")
      .function("narrow .narrow")
      .attr("step", int64_t{1})
      .traits(kFree)
      .moves(Movement::kSlice)
      .batches(Batching::kAlongAxis)
      .linear_in()
      .eliminates(its_input)
      .body(narrow_body)
      .gradient(narrow_gradient);
  op("Place")
      .inputs({"x"})
      .moves(Movement::kPad)
      .batches(Batching::kAlongAxis)
      .body(place_body)
      .gradient([](const Backward& b) {
        const int64_t axis = axis_of(b.attrs, b.x().ndim());
        return strided(b.dy(), axis, attr<int64_t>(b.attrs, "start"), b.x().shape()[axis],
                       attr<int64_t>(b.attrs, "step"));
      });
  op("StridedSlice")
      .inputs({"x"})
      .doc("x[begin[0]:end[0]:strides[0], ...], as Python slices. Indexing a tensor makes one.")
      .settings("int[] begin, int[] end, int[] strides=None")
      .function("strided_slice")
      .traits(kFree)
      .moves(Movement::kComposed)
      .composite(strided_slice);
}

}  // namespace shardwright::internal
