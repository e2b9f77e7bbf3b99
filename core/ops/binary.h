// The overloads of an elementwise op of two operands, from one declaration: a class for two
// tensors, one for a tensor and a number, and the functions, methods and operators that pick one.
#pragma once

#include <optional>

#include "core/ops/families.h"

namespace shardwright::internal {

// What the gradient of y = f(x, other) is written from. A number is a constant here.
struct Sides {
  Tensor x;
  Tensor other;
  Tensor y;
  Tensor dy;
  std::optional<double> other_number = {};  // The value of `other`, where that is an attribute.
};

enum class Linearity : uint8_t { kNot, kInBoth, kInEach, kInFirst };

struct Binary {
  std::string name;       // "Sub", which also declares SubScalar.
  std::string functions;  // "subtract sub"
  std::string python;     // Its operator's name, if it has one: "sub".
  std::string doc;
  Gives gives = Gives::kSame;
  Expr (*formula)(Expr x, Expr other) = nullptr;
  // The op whose scalar form it is with its operands swapped. With none, a reflected form such as
  // RSubScalar is declared.
  std::string mirror = {};
  Linearity linear = Linearity::kNot;
  // The gradients of the two operands, each with the result's shape.
  Tensor (*by_x)(const Sides&) = nullptr;
  Tensor (*by_other)(const Sides&) = nullptr;
  Arithmetic arithmetic = Arithmetic::kNone;
  // By default the number is converted to the result's type, and goes into `formula`.
  Expr (*with_number)(Expr x, DType dtype, const Attr& number) = nullptr;
};

void declare_binaries(OpList& op, const std::vector<Binary>& binaries);

}  // namespace shardwright::internal
