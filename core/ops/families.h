// The families of built-in ops, one to a file, and what their declarations share.
#pragma once

#include <functional>
#include <vector>

#include "core/base/checks.h"
#include "core/base/promotion.h"
#include "core/expr/body.h"
#include "core/op/attributes.h"
#include "core/op/builders.h"
#include "core/op/op.h"
#include "core/ops/ops.h"

namespace shardwright::internal {

// `op("Name")` begins a declaration. core/ops/builtin.cc lists the functions that take one.
struct OpList {
  Op& operator()(std::string name);

  std::vector<Op>& ops;
  std::string_view family;
};

// The type of an elementwise op's result.
enum class Gives : uint8_t {
  kSame,    // The type that holds its inputs.
  kNumber,  // As kSame, but int64 for bools.
  kFloat,   // As kSame, but float32 for bools and integers.
  kBool,    // A bool, and its inputs keep their own types.
};

DType result_type(Gives gives, DType of_inputs);
// The body that applies `function` to the elements of broadcast inputs.
std::function<void(Body&)> elementwise(Gives gives, std::function<Expr(const Exprs&)> function);
// Declares an elementwise op of one input, whose function and method have the names `functions`.
Op& declare_unary(OpList& op, const char* name, const std::string& functions, Gives gives,
                  Expr (*formula)(Expr), std::string doc);
// "abs .abs" for "abs".
std::string with_methods(const std::string& functions);

// `grad` summed over the dimensions along which `input` was broadcast.
Tensor unbroadcast(const Tensor& grad, const Tensor& input);
// The gradient of a function that is flat wherever it has one.
Tensor zero_gradient(const Backward& b);
// For `eliminates`: an op that changes nothing if it keeps its input's type and shape.
int its_input(const Types& inputs, const Attrs& attrs);

// The subscript into `size` elements that is nearest to `place`.
Expr nearest_within(Expr place, int64_t size);

// A bool, an integer or a float attribute as an operand.
Operand operand_of(const Attr& number);

// Throws a TypeError unless the input is a float, or is an integer.
void require_float(std::string_view input, DType dtype);
void require_integer(std::string_view input, DType dtype);

}  // namespace shardwright::internal
