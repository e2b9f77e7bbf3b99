// Reductions, searches and running totals.
#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

using Fold = Tensor (*)(const Tensor&, const Axes&, bool);

Tensor reduced(Use& n, Fold fold) {
  const Axes axes = n.integers("axes", 1);
  const bool keepdims = n.flag("keepdims");
  // What comes before and after the fold is still done.
  if (n.flag("noop_with_empty_axes") && axes.empty())
    return fold(ops::expand_dims(n[0], 0), {0}, false);
  return fold(n[0], axes, keepdims);
}

// Integers go through floats that hold them.
Tensor real(const Tensor& x) { return is_float(x.dtype()) ? x : x.astype(DType::kFloat64); }

Tensor extreme_place(Use& n, bool largest) {
  const int64_t axis = n.axis(n[0].ndim());
  const bool last = n.flag("select_last_index");
  const Tensor x = last ? ops::flip(n[0], {axis}) : n[0];
  const Tensor place =
      largest ? x.argmax(axis, n.flag("keepdims")) : x.argmin(axis, n.flag("keepdims"));
  return last ? x.shape()[axis] - 1 - place : place;
}

Tensors top_k(Use& n) {
  n.ignore("sorted");
  const int64_t k = n.has(1) ? n.integer(1) : n.integer("k");
  const bool largest = n.get<int64_t>("largest", 1) != 0;
  const auto turned = [&](const Tensor& x) { return largest ? x : is_float(x.dtype()) ? -x : ~x; };
  const Tensors found = ops::TopK(k, n.integer("axis")).apply({turned(n[0])});
  return {turned(found[0]), found[1]};
}

// Each round doubles the number of factors.
Tensor running_product(Use& n) {
  Tensor x = n[0];
  const int64_t axis = checked_axis(n.integer(1), x.ndim());
  const int64_t size = x.shape()[axis];
  const bool reverse = n.flag("reverse");
  const auto shifted = [&](int64_t by) {
    Shape widths(2 * x.ndim());
    widths[2 * axis] = reverse ? -by : by;
    widths[2 * axis + 1] = -widths[2 * axis];
    return ops::pad(x, widths, "constant", 1);
  };
  x = shifted(n.flag("exclusive") && size > 0 ? 1 : 0);
  for (int64_t by = 1; by < size; by *= 2) x = x * shifted(by);
  return x;
}

}  // namespace

void declare_reductions(Operators& add) {
  using X = const Tensor&;
  using A = const Axes&;
  for (const auto& [name, fold] : std::map<std::string, Fold>{
           {"ReduceSum", [](X x, A axes, bool keep) { return x.sum(axes, keep); }},
           {"ReduceMean", [](X x, A axes, bool keep) { return real(x).mean(axes, keep); }},
           {"ReduceMax", [](X x, A axes, bool keep) { return x.max(axes, keep); }},
           {"ReduceMin", [](X x, A axes, bool keep) { return x.min(axes, keep); }},
           {"ReduceProd", [](X x, A axes, bool keep) { return x.prod(axes, keep); }},
           {"ReduceL1", [](X x, A axes, bool keep) { return ops::abs(x).sum(axes, keep); }},
           {"ReduceL2", [](X x, A axes, bool keep) { return ops::norm(real(x), 2, axes, keep); }},
           {"ReduceSumSquare",
            [](X x, A axes, bool keep) { return ops::square(x).sum(axes, keep); }},
           {"ReduceLogSum",
            [](X x, A axes, bool keep) { return ops::log(real(x).sum(axes, keep)); }},
           {"ReduceLogSumExp",
            [](X x, A axes, bool keep) { return ops::logsumexp(real(x), axes, keep); }}}) {
    add(name, [fold = fold](Use& n) { return reduced(n, fold); });
  }
  add("ArgMax", [](Use& n) { return extreme_place(n, true); });
  add("ArgMin", [](Use& n) { return extreme_place(n, false); });
  add("TopK", top_k);
  add("CumSum", [](Use& n) {
    return ops::CumSum(n.integer(1), n.flag("exclusive"), n.flag("reverse"))(n[0]);
  });
  add("CumProd", running_product);
}

}  // namespace shardwright::internal::onnx
