// Reductions and scans that are composed of other ops.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/ops/reducing.h"

namespace shardwright::internal {
namespace {

// Multiplies halves together, so it is exact for integers, and its gradient needs no division.
Tensor product_of(const Tensors& inputs, const Attrs& attrs) {
  Tensor x = converted(inputs[0], sum_type(inputs[0].dtype()));
  if (reduced_count(x, attrs) == 0) return apply("ReduceSum", {x}, attrs) + 1;
  const std::vector<bool> reduced = chosen_dims(attr<Axes>(attrs, "axes"), x.ndim());
  for (int64_t d = 0; d < std::ssize(reduced); ++d) {
    while (reduced[d] && x.shape()[d] > 1) {
      const int64_t half = x.shape()[d] / 2;
      const Tensor pairs = ops::narrow(x, d, 0, half) * ops::narrow(x, d, half, half);
      x = x.shape()[d] % 2 == 0 ? pairs : ops::concat({pairs, ops::narrow(x, d, 2 * half, 1)}, d);
    }
  }
  return as_asked(x, inputs[0], attrs);
}

Tensor variance(const Tensors& inputs, const Attrs& attrs) {
  const Tensor x = floated(inputs[0]);
  const auto& axes = attr<Axes>(attrs, "axes");
  const double freedom =
      static_cast<double>(reduced_count(x, attrs)) - attr<double>(attrs, "correction");
  return ops::square(x - x.mean(axes, true)).sum(axes, attr<bool>(attrs, "keepdims")) /
         std::max(freedom, 0.0);
}

// Its gradient at 0 is 0, as in PyTorch's norms.
Tensor root(const Tensor& x, double degree) {
  const Tensor is_zero = ops::equal(x, 0);
  const Tensor safe = ops::where(is_zero, 1, x);
  return ops::where(is_zero, 0, degree == 2 ? ops::sqrt(safe) : ops::pow(safe, 1 / degree));
}

Tensor p_norm(const Tensors& inputs, const Attrs& attrs) {
  const Tensor x = floated(inputs[0]);
  const auto p = attr<double>(attrs, "p");
  const auto& axes = attr<Axes>(attrs, "axes");
  const bool keepdims = attr<bool>(attrs, "keepdims");
  if (!(p > 0)) throw ValueError(fmt::format("p must be above 0, not {}", p));
  if (std::isinf(p)) return ops::abs(x).max(axes, keepdims);
  if (p == 1) return ops::abs(x).sum(axes, keepdims);
  return root((p == 2 ? ops::square(x) : ops::pow(ops::abs(x), p)).sum(axes, keepdims), p);
}

// The least place of an element that is as extreme as any. Both reductions can be sharded.
Tensor first_extreme(const Tensor& x, const Attrs& attrs, bool largest) {
  const auto& axes = attr<Axes>(attrs, "axes");
  const Tensor wins = largest ? x >= x.max(axes, true) : x <= x.min(axes, true);
  const Shape shape = x.shape();
  const std::vector<bool> reduced = chosen_dims(axes, shape.size());
  Tensor place = scalar(x, false, DType::kInt64);
  for (size_t d = 0; d < shape.size(); ++d) {
    if (!reduced[d]) continue;
    Shape column(shape.size() - d, 1);
    column[0] = shape[d];
    place = place * shape[d] + iota(x, shape[d]).reshape(column);
  }
  return ops::where(wins | ops::isnan(x), place, reduced_count(x, attrs) - 1)
      .min(axes, attr<bool>(attrs, "keepdims"));
}

// Each round doubles the number of elements in each sum, so the order is the same in any layout.
Tensor running_sum(const Tensors& inputs, const Attrs& attrs) {
  Tensor x = converted(inputs[0], sum_type(inputs[0].dtype()));
  const int64_t axis = axis_of(attrs, x.ndim());
  const int64_t size = x.shape()[axis];
  const bool reverse = attr<bool>(attrs, "reverse");
  const auto shifted = [&](int64_t by) {
    return placed(ops::narrow(x, axis, reverse ? by : 0, size - by), axis, reverse ? 0 : by, size);
  };
  x = attr<bool>(attrs, "exclusive") && size > 0 ? shifted(1) : ops::identity(x);
  for (int64_t by = 1; by < size; by *= 2) x = x + shifted(by);
  return x;
}

}  // namespace

void declare_statistics(OpList& op) {
  using X = const Tensors&;
  declare_reduction(op, "ReduceProd", "prod", "The product.").composite(product_of);
  declare_reduction(op, "ReduceVar", "var",
                    "The variance. The divisor is the count less `correction`, which is 1 as in "
                    "PyTorch; NumPy's is 0.",
                    ", float correction=1")
      .composite(variance);
  declare_reduction(op, "ReduceStd", "std",
                    "The standard deviation, with the divisor of ReduceVar.",
                    ", float correction=1")
      .composite([](X x, const Attrs& attrs) { return root(variance(x, attrs), 2); });
  op("LpNorm")
      .inputs({"x"})
      .doc("The p-norm of the elements along `axis`. p is above 0, and may be infinite.")
      .settings("float p=2, int[] axis:axes=None, bool keepdims=False")
      .function("norm .norm")
      .traits(kWide)
      .batches(Batching::kAlongAxes)
      .composite(p_norm);
  for (const bool largest : {true, false}) {
    op(largest ? "Argmax" : "Argmin")
        .inputs({"x"})
        .doc(fmt::format("The int64 index of the first {} element, or of the first NaN. With no "
                         "axis, the function counts all elements in row-major order.",
                         largest ? "largest" : "smallest"))
        .settings("int[] axis:axes=-1, bool keepdims=False")
        .function(with_methods(largest ? "argmax" : "argmin"),
                  "Tensor x, int[] axis:axes=(), bool keepdims=False")
        .traits(kDetached)
        .computes(Arithmetic::kArgExtreme)
        .batches(Batching::kAlongAxes)
        .composite(
            [largest](X x, const Attrs& attrs) { return first_extreme(x[0], attrs, largest); });
  }
  op("CumSum")
      .inputs({"x"})
      .doc(
          "Running sums along `axis`. `exclusive` leaves each element out of its own sum, and "
          "`reverse` sums from the end.")
      .settings("int axis, bool exclusive=False, bool reverse=False")
      .function("cumsum .cumsum")
      .computes(Arithmetic::kRunningSum)
      .traits(kWide)
      .batches(Batching::kAlongAxis)
      .composite(running_sum)
      .gradient([](const Backward& b) {
        Attrs attrs = b.attrs;
        attrs["reverse"] = !attr<bool>(attrs, "reverse");
        return running_sum(b.grads, attrs);
      });
}

}  // namespace shardwright::internal
