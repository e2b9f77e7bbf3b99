#include "core/ops/families.h"

#include <fmt/format.h>

namespace shardwright::internal {

std::function<void(Body&)> elementwise(Gives gives, std::function<Expr(const Exprs&)> function) {
  return [gives, function = std::move(function)](Body& body) {
    std::vector<Shape> shapes;
    DType dtype = gives == Gives::kSame ? DType::kBool : DType::kInt32;
    for (int i = 0; i < body.input_count(); ++i) {
      shapes.push_back(body.shape(i));
      dtype = promote(dtype, body.dtype(i));
    }
    if (gives == Gives::kFloat) dtype = as_float(dtype);
    const Exprs at = body.indices(broadcast_shape(shapes));
    Exprs elements;
    for (int i = 0; i < body.input_count(); ++i) {
      elements.push_back(cast(body.load_broadcast(i, at), widen(dtype)));
    }
    body.store(at, function(elements), gives == Gives::kBool ? DType::kBool : dtype);
  };
}

Tensor unbroadcast(const Tensor& grad, const Tensor& input) {
  const Shape from = grad.shape();
  const Shape to = input.shape();
  const int64_t added = std::ssize(from) - std::ssize(to);
  Axes leading;
  Axes stretched;
  for (int64_t d = 0; d < std::ssize(from); ++d) {
    if (d < added) {
      leading.push_back(d);
    } else if (to[d - added] != from[d]) {
      stretched.push_back(d - added);
    }
  }
  const Tensor result = leading.empty() ? grad : grad.sum(leading);
  return stretched.empty() ? result : result.sum(stretched, true);
}

Tensor converted(const Tensor& x, DType dtype) { return x.dtype() == dtype ? x : x.astype(dtype); }

Tensor iota(const Tensor& beside, int64_t count, DType dtype) {
  return apply(TensorAccess::ir(beside),
               {.op = &builtin_op("Iota"), .attrs = {{"count", count}, {"dtype", dtype}}})[0];
}

Tensor einsum(const std::string& equation, const Tensor& a, const Tensor& b, DType dtype) {
  return apply("Einsum", {a, b}, {{"equation", equation}, {"dtype", dtype}});
}

void require_float(std::string_view input, DType dtype) {
  if (!is_float(dtype)) {
    throw TypeError(fmt::format("{} must be a float tensor, not {}. Convert it with astype.", input,
                                to_string(dtype)));
  }
}

void require_integer(std::string_view input, DType dtype) {
  if (dtype != DType::kInt32 && dtype != DType::kInt64) {
    throw TypeError(fmt::format("{} must be int32 or int64, not {}", input, to_string(dtype)));
  }
}

}  // namespace shardwright::internal
