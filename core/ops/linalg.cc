// Factorisations, and what is solved with them.
#include <fmt/format.h>

#include "core/op/rule.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

Tensor flipped(const Tensor& x) { return ops::swapaxes(x, -1, -2); }

Shape leading(const Tensor& x, int64_t last) {
  Shape shape = x.shape();
  shape.resize(shape.size() - last);
  return shape;
}

// Checks that `a` is square, and gives it in float32 or float64, which are what LAPACK has.
Tensor square(const Tensor& a) {
  const Shape shape = a.shape();
  if (shape.size() < 2 || shape.back() != shape[shape.size() - 2])
    throw ValueError(fmt::format("it takes square matrices in the last two dimensions, not {}",
                                 to_string(shape)));
  checked_count("a matrix's size", shape.back(), 1, INT32_MAX);
  return converted(a, widen(as_float(a.dtype())));
}

Tensors run(const char* routine, const Tensors& inputs) {
  return apply(TensorAccess::ir(inputs[0]), {.op = &builtin_op("Lapack"),
                                             .attrs = {{"routine", std::string(routine)}},
                                             .inputs = values_of(inputs)});
}

// The pivots counted from 1, and clipped to the matrix, since LAPACK trusts them.
Tensor lapack_pivots(const Tensor& lu, const Tensor& pivots) {
  require_integer("pivots", pivots.dtype());
  if (pivots.shape() != leading(lu, 1)) {
    throw ValueError(fmt::format("the factors {} need pivots of {}, not {}", to_string(lu.shape()),
                                 to_string(leading(lu, 1)), to_string(pivots.shape())));
  }
  return ops::clip(converted(pivots, DType::kInt32), 0, lu.shape().back() - 1) + 1;
}

Tensor broadcast_batch(const Tensor& x, Shape batch, int64_t last) {
  const Shape own = x.shape();
  batch.insert(batch.end(), own.end() - last, own.end());
  return batch == own ? x : ops::broadcast_to(x, batch);
}

// A vector, as one column.
Tensor as_columns(const Tensor& x, const Tensor& b) {
  Shape shape = x.shape();
  shape.push_back(1);
  return b.ndim() == 1 ? x.reshape(shape) : x;
}

Tensor solve_factored(const Tensor& lu, const Tensor& pivots, const Tensor& b) {
  const Tensor columns = as_columns(b, b);
  if (b.ndim() == 0 || leading(columns, 1).back() != lu.shape().back()) {
    throw ValueError(fmt::format("matrices of {} cannot be solved for a right side of {}",
                                 to_string(lu.shape()), to_string(b.shape())));
  }
  const Shape batch = broadcast_shape({leading(lu, 2), leading(columns, 2)});
  const Tensor x =
      run("getrs", {broadcast_batch(converted(columns, lu.dtype()), batch, 2),
                    broadcast_batch(lu, batch, 2), broadcast_batch(pivots, batch, 1)})[0];
  return b.ndim() == 1 ? x.reshape(leading(x, 1)) : x;
}

Tensor solve(const Tensors& x, const Attrs& /*attrs*/) {
  const DType dtype = as_float(promote(x[0].dtype(), x[1].dtype()));
  const Tensors factors = run("getrf", {square(converted(x[0], dtype))});
  return converted(solve_factored(factors[0], factors[1], x[1]), dtype);
}

Tensors solve_gradient(const Backward& b) {
  const Tensor& sides = b.inputs[1];
  const Tensor columns = linalg::solve(flipped(b.x()), as_columns(b.dy(), sides));
  return {unbroadcast(-ops::MatMul(false, true)(columns, as_columns(b.y(), sides)), b.x()),
          unbroadcast(columns.reshape(b.y().shape()), sides)};
}

// With P the lower half of L' dL, it is the symmetric part of inv(L') P inv(L).
Tensor cholesky_gradient(const Backward& b) {
  const Tensor product = ops::MatMul(true, false)(b.y(), b.dy());
  const Tensor symmetric = (ops::tril(product) + flipped(ops::tril(product, -1))) * 0.5;
  const Tensor inverse = linalg::inv(b.y());
  return ops::MatMul(true, false)(inverse, ops::matmul(symmetric, inverse));
}

Tensor tensor_dot(const Tensors& x, const Attrs& attrs) {
  const auto& a_axes = attr<Axes>(attrs, "a_axes");
  const auto& b_axes = attr<Axes>(attrs, "b_axes");
  if (a_axes.size() != b_axes.size()) throw ValueError("it needs as many axes of each input");
  std::string a = std::string("abcdefghijkl").substr(0, x[0].ndim());
  std::string b = std::string("mnopqrstuvwx").substr(0, x[1].ndim());
  std::string result = a + b;
  for (size_t k = 0; k < a_axes.size(); ++k) {
    const int64_t i = checked_axis(a_axes[k], a.size());
    const int64_t j = checked_axis(b_axes[k], b.size());
    if (std::erase(result, a[i]) + std::erase(result, b[j]) != 2)
      throw ValueError("an axis is named twice");
    if (x[0].shape()[i] != x[1].shape()[j]) {
      throw ValueError(fmt::format("axis {} of {} and axis {} of {} differ in size", i,
                                   to_string(x[0].shape()), j, to_string(x[1].shape())));
    }
    b[j] = a[i];
  }
  return ops::einsum(a + "," + b + "->" + result, x);
}

Types lapack_types(const Types& inputs, const Attrs& attrs) {
  const Shape& shape = inputs[0].shape;
  if (attr<std::string>(attrs, "routine") != "getrf") return {inputs[0]};
  return {inputs[0], {DType::kInt32, Shape(shape.begin(), shape.end() - 1)}};
}

// Matrices stay whole, but for the columns of a right side.
Rule lapack_rule(const Types& inputs, const Types& outputs) {
  Rule rule;
  const Shape& first = inputs[0].shape;
  Rule::Dims batch;
  for (size_t d = 0; d + 2 < first.size(); ++d) batch.push_back({rule.add(first[d])});
  const auto dims_of = [&](const TensorType& type, bool is_sides) {
    Rule::Dims dims = batch;
    for (size_t d = batch.size(); d < type.shape.size(); ++d)
      dims.push_back({rule.add(type.shape[d], is_sides && d > batch.size())});
    return dims;
  };
  for (const TensorType& type : inputs)
    rule.inputs.push_back(dims_of(type, inputs.size() == 3 && rule.inputs.empty()));
  rule.outputs.push_back(rule.inputs[0]);
  if (outputs.size() > 1) rule.outputs.push_back(dims_of(outputs[1], false));
  return rule;
}

}  // namespace

void declare_linalg(OpList& op) {
  using X = const Tensors&;
  using A = const Attrs&;
  const auto declare = [&](const char* name, std::vector<std::string> inputs, const char* function,
                           const char* doc) -> Op& {
    return op(name).inputs(std::move(inputs)).doc(doc).function(function).traits(kWide);
  };
  declare(
      "Cholesky", {"a"}, "cholesky",
      "The lower triangular L with L @ L.T = a, from a's lower half. The gradient is symmetric.")
      .composite([](X x, A) {
        return converted(ops::tril(run("potrf", {square(x[0])})[0]), as_float(x[0].dtype()));
      })
      .gradient(cholesky_gradient);
  declare("Solve", {"a", "b"}, "solve",
          "The x with a @ x = b. Leading dimensions broadcast, and b may be one vector.")
      .composite(solve)
      .gradient(solve_gradient);
  declare("Inv", {"a"}, "inv", "The inverse of each matrix.")
      .composite([](X x, A) {
        return converted(run("getri", run("getrf", {square(x[0])}))[0], as_float(x[0].dtype()));
      })
      .gradient([](const Backward& b) {
        return -ops::MatMul(true, false)(b.y(), ops::MatMul(false, true)(b.dy(), b.y()));
      });
  op("TensorDot")
      .inputs({"a", "b"})
      .doc("Sums the products over pairs of axes. `sw.linalg.tensordot` takes NumPy's `axes`.")
      .settings("int[] a_axes, int[] b_axes")
      .traits(kMatrix | kTakesWeights)
      .composite(tensor_dot);
  declare("Potrf", {"a"}, "potrf",
          "LAPACK's: the lower half is Cholesky's, and the upper is a's. It has no gradient, nor "
          "have the next three.")
      .composite([](X x, A) { return run("potrf", {square(x[0])}); });
  declare("Getrf", {"a"}, "getrf",
          "The LU factors in one matrix, and the rows that were swapped, counted from 0.")
      .composite([](X x, A) {
        const Tensors factors = run("getrf", {square(x[0])});
        return Tensors{factors[0], factors[1] - 1};
      });
  declare("Getrs", {"lu", "pivots", "b"}, "getrs", "`solve`, from the results of `getrf`.")
      .composite([](X x, A) {
        const Tensor lu = square(x[0]);
        return solve_factored(lu, lapack_pivots(lu, x[1]), x[2]);
      });
  declare("Getri", {"lu", "pivots"}, "getri", "`inv`, from the results of `getrf`.")
      .composite([](X x, A) {
        const Tensor lu = square(x[0]);
        return run("getri", {lu, lapack_pivots(lu, x[1])});
      });
  // Its inputs are in the order of a kLapack call's, but row-major.
  op("Lapack")
      .inputs({"inputs..."})
      .calls("lapack")
      .factorises([](A attrs) { return attr<std::string>(attrs, "routine") != "getrs"; })
      .stated(lapack_types, lapack_rule);
}

}  // namespace shardwright::internal
