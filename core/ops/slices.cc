// Taking parts of a dimension, and putting parts together. That dimension cannot be cut.
#include <fmt/format.h>

#include "core/ops/families.h"
#include "core/ops/structure.h"

namespace shardwright::internal {
namespace {

int64_t axis_of(const Attrs& attrs, size_t ndim) {
  return checked_axis(attr<int64_t>(attrs, "axis"), ndim);
}

// The element of `input` that lies at `at` when the input begins at `start` along `axis`. Outside
// the input it is the nearest element, so that the load is always in bounds.
Expr load_placed(Body& body, int input, Exprs at, int64_t axis, int64_t start) {
  const int64_t last = body.shape(input)[axis] - 1;
  if (last == 0) {
    at[axis] = body.integer(0);
  } else {
    const Expr shifted = binary(Code::kMax, at[axis] - body.integer(start), body.integer(0));
    at[axis] = binary(Code::kMin, shifted, body.integer(last));
  }
  return body.load(input, at);
}

void narrow_body(Body& body) {
  Shape shape = body.shape(0);
  const int64_t axis = axis_of(body.attrs(), shape.size());
  const auto start = body.get<int64_t>("start");
  const auto length = body.get<int64_t>("length");
  if (start < 0 || length < 1 || length > shape[axis] - start) {
    throw ValueError(fmt::format("{} elements from {} on do not lie within dimension {} of {}",
                                 length, start, axis, to_string(shape)));
  }
  shape[axis] = length;
  const Exprs at = body.indices(shape);
  Exprs from = at;
  from[axis] = at[axis] + body.integer(start);
  body.store(at, body.load(0, from), body.dtype(0));
}

void pad_body(Body& body) {
  Shape shape = body.shape(0);
  const int64_t axis = axis_of(body.attrs(), shape.size());
  const auto start = body.get<int64_t>("start");
  const int64_t end = start + shape[axis];
  shape[axis] = body.get<int64_t>("size");
  const Exprs at = body.indices(shape);
  const Expr inside =
      binary(Code::kAnd, body.integer(start - 1) < at[axis], at[axis] < body.integer(end));
  const Expr element = load_placed(body, 0, at, axis, start);
  body.store(at, select(inside, element, like(element, 0)), body.dtype(0));
}

void concat_body(Body& body) {
  Shape shape = body.shape(0);
  const int64_t axis = axis_of(body.attrs(), shape.size());
  Shape starts;
  DType dtype = DType::kBool;
  shape[axis] = 0;
  for (int i = 0; i < body.input_count(); ++i) {
    Shape expected = shape;
    if (body.shape(i).size() == shape.size()) expected[axis] = body.shape(i)[axis];
    if (body.shape(i) != expected) {
      throw ValueError(fmt::format("the shapes {} and {} may differ only in dimension {}",
                                   to_string(body.shape(0)), to_string(body.shape(i)), axis));
    }
    starts.push_back(shape[axis]);
    shape[axis] += expected[axis];
    dtype = promote(dtype, body.dtype(i));
  }
  const Exprs at = body.indices(shape);
  Expr value = load_placed(body, 0, at, axis, 0);
  for (int i = 1; i < body.input_count(); ++i) {
    const Expr element = load_placed(body, i, at, axis, starts[i]);
    value = select(at[axis] < body.integer(starts[i]), value, element);
  }
  body.store(at, value, dtype);
}

Tensors split(const Tensors& x, const Attrs& attrs) {
  const int64_t axis = axis_of(attrs, x[0].ndim());
  const int64_t size = x[0].shape()[axis];
  const auto count = attr<int64_t>(attrs, "output_num");
  if (count < 1 || size % count != 0) {
    throw ValueError(fmt::format("dimension {} of {} does not split into {} equal parts", axis,
                                 to_string(x[0].shape()), count));
  }
  Tensors parts;
  for (int64_t start = 0; start < size; start += size / count) {
    parts.push_back(ops::narrow(x[0], axis, start, size / count));
  }
  return parts;
}

}  // namespace

void declare_slices(OpList& op) {
  op("Narrow")
      .inputs({"x"})
      .traits(kFree)
      .linear_in()
      .body(narrow_body)
      .gradient([](const Backward& b) {
        Attrs attrs = b.attrs;
        attrs["size"] = b.x().shape()[axis_of(attrs, b.x().ndim())];
        return Tensors{apply("Pad", b.grads, attrs)};
      });

  // Zeros, with the input from "start" on along "axis", which then has "size" elements.
  op("Pad").inputs({"x"}).body(pad_body);

  op("Concat").inputs({"parts..."}).body(concat_body).gradient([](const Backward& b) {
    const int64_t axis = axis_of(b.attrs, b.y().ndim());
    Tensors grads;
    int64_t start = 0;
    for (const Tensor& part : b.inputs) {
      grads.push_back(ops::narrow(b.dy(), axis, start, part.shape()[axis]));
      start += part.shape()[axis];
    }
    return grads;
  });

  op("Split").inputs({"x"}).traits(kFree).composite(split).gradient([](const Backward& b) {
    return Tensors{ops::concat(b.grads, attr<int64_t>(b.attrs, "axis"))};
  });
}

}  // namespace shardwright::internal
