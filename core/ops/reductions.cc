// Sums, means and extremes over some dimensions.
#include <fmt/format.h>

#include "core/ops/reducing.h"

namespace shardwright::internal {
namespace {

std::function<void(Body&)> reduction(Combiner combiner) {
  return [combiner](Body& body) {
    const Exprs at = body.indices(body.shape(0));
    const std::vector<bool> reduced = chosen_dims(body.get<Axes>("axes"), at.size());
    Exprs remaining;
    Exprs over;
    for (size_t d = 0; d < at.size(); ++d) {
      (reduced[d] ? over : remaining).push_back(at[d]);
      if (reduced[d] && body.get<bool>("keepdims")) remaining.push_back(body.integer(0));
      if (reduced[d] && combiner != Combiner::kSum && body.shape(0)[d] == 0) {
        throw ValueError(fmt::format("dimension {} is empty, so it has no extreme", d));
      }
    }
    const DType dtype = combiner == Combiner::kSum ? sum_type(body.dtype(0)) : body.dtype(0);
    const DType wide = size_of(widen(dtype)) < 4 ? DType::kInt32 : widen(dtype);
    body.store(remaining, body.reduce(combiner, cast(body.load(0, at), wide), over), dtype);
  };
}

// A reduction's result or its gradient, with the reduced dimensions back at size 1.
Tensor with_reduced_dims(const Backward& b, const Tensor& result) {
  const Shape shape = reduced_shape(b.x(), attr<Axes>(b.attrs, "axes"), true);
  return result.shape() == shape || result.ndim() == 0 ? result : result.reshape(shape);
}

// Ties share the gradient evenly.
Tensor extreme_gradient(const Backward& b) {
  const Tensor won = ops::equal(b.x(), with_reduced_dims(b, b.y())).astype(b.dy().dtype());
  return won * (with_reduced_dims(b, b.dy()) / won.sum(attr<Axes>(b.attrs, "axes"), true));
}

// The division follows the sum of all shards, and is by the whole tensor's count.
Tensor mean(const Tensors& x, const Attrs& attrs) {
  return apply("ReduceSum", {floated(x[0])}, attrs) / reduced_count(x[0], attrs);
}

Tensor log_sum_exp(const Tensors& inputs, const Attrs& attrs) {
  const Tensor x = floated(inputs[0]);
  const auto& axes = attr<Axes>(attrs, "axes");
  const Tensor largest = x.max(axes, true);
  const Tensor top = ops::where(ops::isfinite(largest), largest, 0);
  return as_asked(ops::log(ops::exp(x - top).sum(axes, true)) + top, x, attrs);
}

}  // namespace

Op& declare_reduction(OpList& op, const char* name, const char* functions, std::string doc,
                      const std::string& more_settings) {
  return op(name)
      .inputs({"x"})
      .doc(std::move(doc))
      .settings("int[] axis:axes=None, bool keepdims=False" + more_settings)
      .function(with_methods(functions))
      .traits(kWide)
      .batches(Batching::kAlongAxes);
}

DType sum_type(DType dtype) {
  return is_float(dtype) || dtype == DType::kUInt64 ? dtype : DType::kInt64;
}

Shape reduced_shape(const Tensor& x, const Axes& axes, bool keepdims) {
  const Shape from = x.shape();
  const std::vector<bool> reduced = chosen_dims(axes, from.size());
  Shape shape;
  for (size_t d = 0; d < from.size(); ++d) {
    if (keepdims || !reduced[d]) shape.push_back(reduced[d] ? 1 : from[d]);
  }
  return shape;
}

int64_t reduced_count(const Tensor& x, const Attrs& attrs) {
  const Shape shape = x.shape();
  const std::vector<bool> reduced = chosen_dims(attr<Axes>(attrs, "axes"), shape.size());
  int64_t count = 1;
  for (size_t d = 0; d < shape.size(); ++d) count *= reduced[d] ? shape[d] : 1;
  return count;
}

Tensor as_asked(const Tensor& result, const Tensor& x, const Attrs& attrs) {
  return result.reshape(reduced_shape(x, attr<Axes>(attrs, "axes"), attr<bool>(attrs, "keepdims")));
}

void declare_reductions(OpList& op) {
  using B = const Backward&;
  declare_reduction(op, "ReduceSum", "sum",
                    "The sum along `axis`, by default of all elements. Integers sum as int64.")
      .linear_in()
      .body(reduction(Combiner::kSum))
      .gradient([](B b) { return ops::broadcast_to(with_reduced_dims(b, b.dy()), b.x().shape()); });
  declare_reduction(op, "ReduceMean", "mean", "The mean.").composite(mean).gradient([](B b) {
    return ops::broadcast_to(with_reduced_dims(b, b.dy()) / reduced_count(b.x(), b.attrs),
                             b.x().shape());
  });
  declare_reduction(op, "ReduceMax", "max amax",
                    "The largest element, without its index. Ties share the gradient.")
      .body(reduction(Combiner::kMax))
      .gradient(extreme_gradient);
  declare_reduction(op, "ReduceMin", "min amin",
                    "The smallest element, without its index. Ties share the gradient.")
      .body(reduction(Combiner::kMin))
      .gradient(extreme_gradient);
  declare_reduction(op, "ReduceAny", "any", "Whether any element is not 0.")
      .composite([](const Tensors& x, const Attrs& attrs) {
        return apply("ReduceSum", {converted(x[0], DType::kBool)}, attrs) > 0;
      });
  declare_reduction(op, "ReduceAll", "all", "Whether no element is 0.")
      .composite([](const Tensors& x, const Attrs& attrs) {
        return ops::equal(apply("ReduceSum", {ops::logical_not(x[0])}, attrs), 0);
      });
  declare_reduction(op, "LogSumExp", "logsumexp", "log(sum(exp(x))), with no overflow.")
      .composite(log_sum_exp)
      .gradient([](B b) {
        return with_reduced_dims(b, b.dy()) * ops::exp(b.x() - with_reduced_dims(b, b.y()));
      });
}

}  // namespace shardwright::internal
