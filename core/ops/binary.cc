#include "core/ops/binary.h"

#include <fmt/format.h>

#include <array>

namespace shardwright::internal {
namespace {

// The number is a constant of the body, so the kernel reads one tensor, in its own type.
std::function<void(Body&)> scalar_body(const Binary& binary, bool swapped) {
  return [binary, swapped](Body& body) {
    const Attr& number = number_in(body.attrs(), "other");
    const DType dtype = result_type(binary.gives, number_type(number, body.dtype(0)));
    const Exprs at = body.indices(body.shape(0));
    if (binary.with_number != nullptr) {
      return body.store(at, binary.with_number(body.load(0, at), body.dtype(0), number), dtype);
    }
    if (binary.gives != Gives::kBool && !holds(dtype, number)) {
      throw ValueError(fmt::format("{} cannot hold the number in {}. Widen the tensor with astype.",
                                   to_string(dtype), describe(Attrs{{"other", number}})));
    }
    const Expr x = cast(body.load(0, at), widen(dtype));
    const Expr other = body.number(number, dtype);
    body.store(at, swapped ? binary.formula(other, x) : binary.formula(x, other), dtype);
  };
}

// What an op computes once its operands are swapped, if the analyses follow that.
Arithmetic reflected(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kSubtract ? Arithmetic::kSubtractFrom : Arithmetic::kNone;
}

Op& declare_scalar_form(OpList& op, const Binary& binary, bool swapped) {
  Op& form = op((swapped ? "R" : "") + binary.name + "Scalar")
                 .inputs({"x"})
                 .settings("number other")
                 .computes(swapped ? reflected(binary.arithmetic) : binary.arithmetic)
                 .batches(Batching::kElementwise)
                 .body(scalar_body(binary, swapped))
                 .doc(fmt::format("{} with a number for its {} operand.", binary.name,
                                  swapped ? "first" : "second"));
  if (binary.linear == Linearity::kInEach || (binary.linear == Linearity::kInFirst && !swapped)) {
    form.linear_in().eliminates([](const Types&, const Attrs& attrs) {
      return real_of(number_in(attrs, "other")) == 1 ? 0 : -1;
    });
  }
  if (binary.by_x == nullptr) return form;
  return form.gradient([by = swapped ? binary.by_other : binary.by_x, swapped](const Backward& b) {
    const Tensor number = scalar(b.x(), number_in(b.attrs, "other"), b.dy().dtype());
    if (swapped) return by({number, b.x(), b.y(), b.dy()});
    return by({b.x(), number, b.y(), b.dy(), real_of(number_in(b.attrs, "other"))});
  });
}

Op& declare_tensor_form(OpList& op, const Binary& binary) {
  Op& form = op(binary.name).inputs({"x", "other"}).doc(binary.doc);
  form.computes(binary.arithmetic).batches(Batching::kElementwise);
  form.body(elementwise(
      binary.gives, [formula = binary.formula](const Exprs& x) { return formula(x[0], x[1]); }));
  if (binary.linear == Linearity::kInBoth) form.linear_in();
  if (binary.linear >= Linearity::kInEach) form.linear_in({0});
  if (binary.linear == Linearity::kInEach) form.linear_in({1});
  if (binary.by_x == nullptr) return form;
  return form.gradient([by = std::array{binary.by_x, binary.by_other}](const Backward& b) {
    const Sides sides{b.inputs[0], b.inputs[1], b.y(), b.dy()};
    Tensors grads(2);
    for (size_t i = 0; i < grads.size(); ++i) {
      if (b.needed[i]) grads[i] = unbroadcast(by[i](sides), b.inputs[i]);
    }
    return grads;
  });
}

std::string names_of(const Binary& binary) {
  const std::string names = with_methods(binary.functions);
  return binary.python.empty() ? names : fmt::format("{} .__{}__", names, binary.python);
}

// Python mirrors a comparison by itself.
std::string reflected_name(const Binary& binary) {
  const bool has_one = !binary.python.empty() && binary.gives != Gives::kBool;
  return has_one ? fmt::format(" ~__r{}__", binary.python) : "";
}

}  // namespace

void declare_binaries(OpList& op, const std::vector<Binary>& binaries) {
  const auto serve_number_first = [](Op& form, const Binary& binary) {
    form.function(binary.functions + reflected_name(binary), "number x:other, Tensor other:x");
  };
  for (const Binary& binary : binaries) {
    declare_tensor_form(op, binary).function(names_of(binary) + reflected_name(binary));
    Op& form = declare_scalar_form(op, binary, false).function(names_of(binary));
    for (const Binary& other : binaries) {
      if (other.mirror == binary.name) serve_number_first(form, other);
    }
    if (binary.mirror.empty()) serve_number_first(declare_scalar_form(op, binary, true), binary);
  }
}

}  // namespace shardwright::internal
