// The families of built-in ops, one to a file, and what their declarations share.
#pragma once

#include <functional>
#include <vector>

#include "core/body.h"
#include "core/op.h"
#include "core/ops/elementwise.h"

namespace shardwright::internal {

// `op("Name")` begins a declaration. core/ops/builtin.cc lists the functions that take one.
struct OpList {
  Op& operator()(std::string name) { return ops.emplace_back(std::move(name)); }

  std::vector<Op>& ops;
};

// The type of an elementwise op's result.
enum class Gives : uint8_t {
  kSame,    // The type that holds its inputs.
  kNumber,  // The same, but int32 for bools.
  kFloat,   // The same, but float32 for bools and integers.
  kBool,
};

// The body that applies `function` to the elements of broadcast inputs.
std::function<void(Body&)> elementwise(Gives gives, std::function<Expr(const Exprs&)> function);

// `grad` summed over the dimensions along which `input` was broadcast.
Tensor unbroadcast(const Tensor& grad, const Tensor& input);

// `x` in that type, with no node if it has it already.
Tensor converted(const Tensor& x, DType dtype);

// 0, 1, ..., count - 1, in the graph of `beside`.
Tensor iota(const Tensor& beside, int64_t count, DType dtype);

// A product of two tensors, as in "bsk,kn->bsn". A '.' is a dimension of size 1.
Tensor einsum(const std::string& equation, const Tensor& a, const Tensor& b, DType dtype);

// Throws a TypeError unless the input is a float, or is int32 or int64.
void require_float(std::string_view input, DType dtype);
void require_integer(std::string_view input, DType dtype);

}  // namespace shardwright::internal
