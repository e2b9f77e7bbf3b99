// Sums, means and extremes over some dimensions.
#include <fmt/format.h>

#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

std::vector<bool> reduced_dims(const Attrs& attrs, size_t ndim) {
  const auto& axes = attr<Axes>(attrs, "axes");
  std::vector<bool> reduced(ndim, axes.empty());
  for (int64_t axis : axes) {
    const int64_t dim = checked_axis(axis, ndim);
    if (reduced[dim]) throw ValueError(fmt::format("axis {} is given twice", dim));
    reduced[dim] = true;
  }
  return reduced;
}

std::function<void(Body&)> reduction(Combiner combiner) {
  return [combiner](Body& body) {
    const Exprs at = body.indices(body.shape(0));
    const std::vector<bool> reduced = reduced_dims(body.attrs(), at.size());
    Exprs kept;
    Exprs over;
    for (size_t d = 0; d < at.size(); ++d) {
      (reduced[d] ? over : kept).push_back(at[d]);
      if (reduced[d] && body.get<bool>("keepdims")) kept.push_back(body.integer(0));
    }
    DType dtype = body.dtype(0);
    if (combiner == Combiner::kSum && !is_float(dtype)) dtype = DType::kInt64;
    const Expr element = cast(body.load(0, at), promote(widen(dtype), DType::kInt32));
    body.store(kept, body.reduce(combiner, element, over), dtype);
  };
}

// A reduction's result or its gradient, with the reduced dimensions back at size 1.
Tensor kept(const Backward& b, const Tensor& result) {
  Shape shape = b.x().shape();
  const std::vector<bool> reduced = reduced_dims(b.attrs, shape.size());
  for (size_t d = 0; d < shape.size(); ++d) {
    if (reduced[d]) shape[d] = 1;
  }
  return result.shape() == shape || result.ndim() == 0 ? result : result.reshape(shape);
}

// Ties share the gradient evenly.
Tensors extreme_gradient(const Backward& b) {
  const Tensor won = ops::equal(b.x(), kept(b, b.y())).astype(b.dy().dtype());
  return {won * (kept(b, b.dy()) / won.sum(attr<Axes>(b.attrs, "axes"), true))};
}

int64_t reduced_count(const Tensor& x, const Tensor& result) {
  return element_count(x.shape()) / element_count(result.shape());
}

}  // namespace

void declare_reductions(OpList& op) {
  op("ReduceSum")
      .inputs({"x"})
      .traits(kWide)
      .linear_in()
      .body(reduction(Combiner::kSum))
      .gradient([](const Backward& b) {
        return Tensors{ops::broadcast_to(kept(b, b.dy()), b.x().shape())};
      });

  // The division follows the sum of all shards, and is by the whole tensor's count.
  op("ReduceMean")
      .inputs({"x"})
      .traits(kWide)
      .composite([](const Tensors& x, const Attrs& attrs) {
        const Tensor total = apply("ReduceSum", {converted(x[0], as_float(x[0].dtype()))}, attrs);
        return Tensors{total / reduced_count(x[0], total)};
      })
      .gradient([](const Backward& b) {
        const Tensor share = kept(b, b.dy()) / reduced_count(b.x(), b.y());
        return Tensors{ops::broadcast_to(share, b.x().shape())};
      });

  op("ReduceMax")
      .inputs({"x"})
      .traits(kWide)
      .body(reduction(Combiner::kMax))
      .gradient(extreme_gradient);
  op("ReduceMin")
      .inputs({"x"})
      .traits(kWide)
      .body(reduction(Combiner::kMin))
      .gradient(extreme_gradient);
}

}  // namespace shardwright::internal
