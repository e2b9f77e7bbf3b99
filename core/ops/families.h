// The families of built-in ops, one to a file, and what their declarations share.
#pragma once

#include <functional>
#include <vector>

#include "core/base/checks.h"
#include "core/base/promotion.h"
#include "core/expr/body.h"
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
  kNumber,  // The same, but int64 for bools.
  kFloat,   // The same, but float32 for bools and integers.
  kBool,    // And its inputs keep their own types.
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

// `x` in that type, with no node if it has it already.
Tensor converted(const Tensor& x, DType dtype);
inline Tensor floated(const Tensor& x) { return converted(x, as_float(x.dtype())); }
// Constants in the graph of `beside`. `iota` is 0, 1, ..., count - 1.
Tensor iota(const Tensor& beside, int64_t count, DType dtype = DType::kInt64);
Tensor scalar(const Tensor& beside, const Attr& number, DType dtype);
// A product of two tensors, as in "bsk,kn->bsn". A '.' is a dimension of size 1.
Tensor product(const std::string& equation, const Tensor& a, const Tensor& b, DType dtype);
// `length` elements along `axis`, `step` apart.
Tensor strided(const Tensor& x, int64_t axis, int64_t start, int64_t length, int64_t step);
// The inverse: a dimension of `size` elements, with `fill` in all the other places.
Tensor placed(const Tensor& x, int64_t axis, int64_t start, int64_t size, int64_t step = 1,
              const Attr& fill = false);
// `values` shaped to broadcast against `x`, with its last dimension along `axis`.
Tensor along_axis(const Tensor& values, int64_t axis, const Tensor& x);
// The subscript into `size` elements that is nearest to `place`.
Expr nearest_within(Expr place, int64_t size);

// An attribute that holds a bool, an integer or a float, and the same as an operand.
const Attr& number_in(const Attrs& attrs, const std::string& name);
Operand operand_of(const Attr& number);
// Attribute "axis", counted from the front.
int64_t axis_of(const Attrs& attrs, size_t ndim);
// For each dimension, whether `axes` has it. No axes means all.
std::vector<bool> chosen_dims(const Axes& axes, size_t ndim);

// Throws a TypeError unless the input is a float, or is an integer.
void require_float(std::string_view input, DType dtype);
void require_integer(std::string_view input, DType dtype);

}  // namespace shardwright::internal
