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

Tensor converted(const Tensor& x, DType dtype) { return x.dtype() == dtype ? x : x.astype(dtype); }

Tensor iota(const Tensor& beside, int64_t count, DType dtype) {
  return apply(TensorAccess::ir(beside),
               {.op = &builtin_op("Iota"), .attrs = {{"count", count}, {"dtype", dtype}}})[0];
}

Tensor scalar(const Tensor& beside, const Attr& number, DType dtype) {
  return apply(TensorAccess::ir(beside),
               {.op = &builtin_op("Full"),
                .attrs = {{"shape", Shape()}, {"dtype", dtype}, {"value", number}}})[0];
}

Tensor product(const std::string& equation, const Tensor& a, const Tensor& b, DType dtype) {
  return apply("Product", {a, b}, {{"equation", equation}, {"dtype", dtype}});
}

Tensor strided(const Tensor& x, int64_t axis, int64_t start, int64_t length, int64_t step) {
  return apply("Narrow", {x},
               {{"axis", axis}, {"start", start}, {"length", length}, {"step", step}});
}

Tensor placed(const Tensor& x, int64_t axis, int64_t start, int64_t size, int64_t step,
              const Attr& fill) {
  return apply("Place", {x},
               {{"axis", axis}, {"start", start}, {"size", size}, {"step", step}, {"fill", fill}});
}

Tensor along_axis(const Tensor& values, int64_t axis, const Tensor& x) {
  Shape shape = values.shape();
  shape.resize(shape.size() + x.ndim() - 1 - axis, 1);
  return values.reshape(shape);
}

Expr nearest_within(Expr place, int64_t size) {
  return binary(Code::kMin, binary(Code::kMax, place, place.body->integer(0)),
                place.body->integer(size - 1));
}

const Attr& number_in(const Attrs& attrs, const std::string& name) {
  const auto found = attrs.find(name);
  if (found == attrs.end()) throw TypeError(fmt::format("it needs the number `{}`", name));
  real_of(found->second);  // Which throws unless it is one.
  return found->second;
}

Operand operand_of(const Attr& number) {
  if (const auto* flag = std::get_if<bool>(&number)) return *flag;
  if (const auto* whole = std::get_if<int64_t>(&number)) return *whole;
  if (const auto* large = std::get_if<uint64_t>(&number)) return *large;
  return real_of(number);
}

int64_t axis_of(const Attrs& attrs, size_t ndim) {
  return checked_axis(attr<int64_t>(attrs, "axis"), ndim);
}

std::vector<bool> chosen_dims(const Axes& axes, size_t ndim) {
  std::vector<bool> chosen(ndim, axes.empty());
  for (int64_t axis : axes) {
    const int64_t dim = checked_axis(axis, ndim);
    if (chosen[dim]) throw ValueError(fmt::format("axis {} is given twice", dim));
    chosen[dim] = true;
  }
  return chosen;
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
