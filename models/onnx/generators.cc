// Operators whose results come from attributes and shapes.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

// A literal 0 could also be a null pointer to an attribute's name.
constexpr size_t kFirstInput = 0;

template <typename T>
Array listed(const std::vector<T>& values) {
  return Array::of<T>({std::ssize(values)}, values);
}

Array constant_value(Use& n) {
  if (n.has("value")) return n.array("value");
  if (n.has("value_int")) return Array::of<int64_t>({}, {n.integer("value_int")});
  if (n.has("value_ints")) return listed(n.get<Shape>("value_ints"));
  if (n.has("value_float")) return {DType::kFloat32, {}, {n.real("value_float")}};
  require(n.has("value_floats"), "it needs a value, and strings are not supported");
  return listed(n.get<std::vector<double>>("value_floats")).cast(DType::kFloat32);
}

Tensor constant_of_shape(Use& n) {
  const Array value = n.has("value") ? n.array("value") : Array();
  require(value.size() == 1, "its value must be one number");
  const Shape shape = n.integers(0);
  check_shape(shape, 0);
  if (element_count(shape) == 0 || is_float(value.dtype()))
    return filled(n.graph, shape, value.get(0), value.dtype());
  return ops::broadcast_to(constant_of(n.graph, value).reshape({}), shape);
}

Tensor shape_of(Use& n) {
  const Shape shape = n[0].shape();
  const auto bounded = [&](int64_t place) {
    return std::clamp<int64_t>(place < 0 ? place + n[0].ndim() : place, 0, n[0].ndim());
  };
  const int64_t start = bounded(n.get<int64_t>("start", 0));
  const int64_t end = std::max(start, bounded(n.get<int64_t>("end", n[0].ndim())));
  return constant_of(n.graph, listed(Shape(shape.begin() + start, shape.begin() + end)));
}

Tensor range(Use& n) {
  n.ignore("stash_type");
  const double start = n.number(0).get(0);
  const double step = n.number(2).get(0);
  // In the type's own precision, a step such as 0.1 goes into the span a whole number of times.
  const double span = Array(is_float(n[0].dtype()) ? widen(n[0].dtype()) : DType::kFloat64, {},
                            {(n.number(1).get(0) - start) / step})
                          .get(0);
  require(std::isfinite(span) && span < kMaxElements,
          "its delta is 0, or it has too many elements");
  if (span <= 0) return filled(n.graph, {0}, 0, n[0].dtype());
  const Tensor steps = n.graph.arange(static_cast<int64_t>(std::ceil(span)),
                                      is_float(n[0].dtype()) ? DType::kFloat64 : DType::kInt64);
  return is_float(n[0].dtype()) ? steps * step + start
                                : steps * n.integer(2) + n.integer(kFirstInput);
}

Tensor eye_like(Use& n) {
  require(n[0].ndim() == 2, "its input must be a matrix");
  const Tensor rows = ops::expand_dims(n.graph.arange(n[0].shape()[0]), 1);
  return ops::equal(n.graph.arange(n[0].shape()[1]) - rows, n.integer("k"))
      .astype(n.has("dtype") ? dtype_numbered(n.integer("dtype")) : n[0].dtype());
}

// a - b cos(t) + c cos(2 t), over one turn.
Tensor window(Use& n, double a, double b, double c) {
  const int64_t size = n.integer(kFirstInput);
  const auto period = static_cast<double>(n.flag("periodic") ? size : size - 1);
  const Tensor angle = n.graph.arange(size, DType::kFloat64) * (2 * std::numbers::pi / period);
  return (a - b * ops::cos(angle) + c * ops::cos(2 * angle))
      .astype(dtype_numbered(n.integer("output_datatype")));
}

}  // namespace

void declare_generators(Operators& add) {
  add("Constant", [](Use& n) { return constant_of(n.graph, constant_value(n)); });
  add("ConstantOfShape", constant_of_shape);
  add("Shape", shape_of);
  add("Size", [](Use& n) {
    return constant_of(n.graph, Array::of<int64_t>({}, {element_count(n[0].shape())}));
  });
  add("Range", range);
  add("EyeLike", eye_like);
  add("HannWindow", [](Use& n) { return window(n, 0.5, 0.5, 0); });
  add("HammingWindow",
      [](Use& n) { return window(n, n.get("alpha", 25.0 / 46), n.get("beta", 21.0 / 46), 0); });
  add("BlackmanWindow", [](Use& n) { return window(n, 0.42, 0.5, 0.08); });
}

}  // namespace shardwright::internal::onnx
