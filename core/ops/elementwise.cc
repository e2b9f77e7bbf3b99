#include "core/ops/elementwise.h"

namespace shardwright {
namespace {

bool is_number(const Operand& operand) { return !std::holds_alternative<Tensor>(operand.value); }

Attrs bounds(const std::optional<Operand>& min, const std::optional<Operand>& max) {
  Attrs attrs;
  if (min) attrs["min"] = internal::number_of(*min);
  if (max) attrs["max"] = internal::number_of(*max);
  return attrs;
}

}  // namespace

Attr internal::number_of(const Operand& number) {
  return std::visit(
      [](const auto& value) -> Attr {
        if constexpr (std::is_arithmetic_v<std::decay_t<decltype(value)>>) {
          return value;
        } else {
          throw TypeError("this setting is a number, not a tensor. Pass a tensor to the function.");
        }
      },
      number.value);
}

std::vector<Operand> internal::operands_of(const std::vector<Tensor>& tensors, Location at) {
  std::vector<Operand> operands;
  operands.reserve(tensors.size());
  for (const Tensor& tensor : tensors) operands.emplace_back(tensor, at);
  return operands;
}

Tensor internal::apply_overload(std::string_view name, std::string_view reflected, const Operand& a,
                                const Operand& b) {
  if (is_number(a) == is_number(b)) return PrimitiveAccess::make(name)(a, b);
  const bool swapped = is_number(a);
  const std::string scalar_form = std::string(swapped ? reflected : name) + "Scalar";
  Operand x = swapped ? b : a;
  x.location = a.location;
  return PrimitiveAccess::make(scalar_form, {{"other", number_of(swapped ? a : b)}})(x);
}

ops::ClipScalar::ClipScalar(const std::optional<Operand>& min, const std::optional<Operand>& max)
    : Primitive("ClipScalar", bounds(min, max)) {}

Tensor ops::clip(const Operand& x, const std::optional<Operand>& min,
                 const std::optional<Operand>& max) {
  if (min && !is_number(*min)) return max ? Clip()(x, *min, *max) : maximum(x, *min);
  if (max && !is_number(*max)) return min ? Clip()(x, *min, *max) : minimum(x, *max);
  return ClipScalar(min, max)(x);
}

}  // namespace shardwright
