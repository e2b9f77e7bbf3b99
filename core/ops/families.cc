#include "core/ops/families.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

namespace shardwright::internal {

Op& OpList::operator()(std::string name) {
  Op& op = ops.emplace_back(std::move(name));
  op.family = family;
  return op;
}

DType result_type(Gives gives, DType of_inputs) {
  if (gives == Gives::kBool) return DType::kBool;
  if (gives == Gives::kFloat) return as_float(of_inputs);
  return gives == Gives::kNumber && of_inputs == DType::kBool ? DType::kInt64 : of_inputs;
}

std::function<void(Body&)> elementwise(Gives gives, std::function<Expr(const Exprs&)> function) {
  return [gives, function = std::move(function)](Body& body) {
    std::vector<Shape> shapes;
    DType dtype = DType::kBool;
    for (int i = 0; i < body.input_count(); ++i) {
      shapes.push_back(body.shape(i));
      if (gives != Gives::kBool) dtype = promote(dtype, body.dtype(i));
    }
    dtype = result_type(gives, dtype);
    const Exprs at = body.indices(broadcast_shape(shapes));
    Exprs elements;
    for (int i = 0; i < body.input_count(); ++i) {
      const Expr element = body.load_broadcast(i, at);
      elements.push_back(gives == Gives::kBool ? element : cast(element, widen(dtype)));
    }
    body.store(at, function(elements), dtype);
  };
}

Op& declare_unary(OpList& op, const char* name, const std::string& functions, Gives gives,
                  Expr (*formula)(Expr), std::string doc) {
  return op(name)
      .inputs({"x"})
      .doc(std::move(doc))
      .function(with_methods(functions))
      .batches(Batching::kElementwise)
      .body(elementwise(gives, [formula](const Exprs& x) { return formula(x[0]); }));
}

std::string with_methods(const std::string& functions) {
  std::string names = functions;
  std::istringstream words(functions);
  for (std::string name; words >> name;) {
    if (name[0] != '.') names += " ." + name;
  }
  return names;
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

Tensor zero_gradient(const Backward& b) {
  return ops::broadcast_to(scalar(b.dy(), 0.0, b.dy().dtype()), b.x().shape());
}

int its_input(const Types& /*inputs*/, const Attrs& /*attrs*/) { return 0; }

Expr nearest_within(Expr place, int64_t size) {
  return binary(Code::kMin, binary(Code::kMax, place, place.body->integer(0)),
                place.body->integer(size - 1));
}

Operand operand_of(const Attr& number) {
  if (const auto* flag = std::get_if<bool>(&number)) return *flag;
  if (const auto* whole = std::get_if<int64_t>(&number)) return *whole;
  if (const auto* large = std::get_if<uint64_t>(&number)) return *large;
  return real_of(number);
}

void require_float(std::string_view input, DType dtype) {
  if (!is_float(dtype)) {
    throw TypeError(fmt::format("{} must be a float tensor, not {}. Convert it with astype.", input,
                                to_string(dtype)));
  }
}

void require_integer(std::string_view input, DType dtype) {
  if (!is_integer(dtype)) {
    throw TypeError(fmt::format("{} must be integers, not {}. Convert them with astype.", input,
                                to_string(dtype)));
  }
}

}  // namespace shardwright::internal
