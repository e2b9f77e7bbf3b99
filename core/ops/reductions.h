// The ops that fold some dimensions of a tensor. No axes means all of them.
#pragma once

#include <optional>

#include "core/graph/primitive.h"

namespace shardwright::ops {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define SHARDWRIGHT_REDUCTION(Class, function)                                             \
  struct Class : Primitive {                                                               \
    explicit Class(const Axes& axes = {}, bool keepdims = false)                           \
        : Primitive(#Class, {{"axes", axes}, {"keepdims", keepdims}}) {}                   \
  };                                                                                       \
  inline Tensor function(const Operand& x, const Axes& axes = {}, bool keepdims = false) { \
    return Class(axes, keepdims)(x);                                                       \
  }
// The divisor is the count less `correction`.
#define SHARDWRIGHT_SPREAD(Class, function)                                                  \
  struct Class : Primitive {                                                                 \
    explicit Class(const Axes& axes = {}, bool keepdims = false, double correction = 1)      \
        : Primitive(#Class,                                                                  \
                    {{"axes", axes}, {"keepdims", keepdims}, {"correction", correction}}) {} \
  };                                                                                         \
  inline Tensor function(const Operand& x, const Axes& axes = {}, bool keepdims = false,     \
                         double correction = 1) {                                            \
    return Class(axes, keepdims, correction)(x);                                             \
  }
// With no axis, the index counts all elements in row-major order.
#define SHARDWRIGHT_SEARCH(Class, function)                                                   \
  struct Class : Primitive {                                                                  \
    explicit Class(int64_t axis = -1, bool keepdims = false) : Class(Axes{axis}, keepdims) {} \
    Class(const Axes& axes, bool keepdims)                                                    \
        : Primitive(#Class, {{"axes", axes}, {"keepdims", keepdims}}) {}                      \
  };                                                                                          \
  inline Tensor function(const Operand& x, std::optional<int64_t> axis = {},                  \
                         bool keepdims = false) {                                             \
    return Class(axis ? Axes{*axis} : Axes(), keepdims)(x);                                   \
  }
// NOLINTEND(bugprone-macro-parentheses)

SHARDWRIGHT_REDUCTION(ReduceSum, sum)
SHARDWRIGHT_REDUCTION(ReduceMean, mean)
SHARDWRIGHT_REDUCTION(ReduceMax, max)
SHARDWRIGHT_REDUCTION(ReduceMin, min)
SHARDWRIGHT_REDUCTION(ReduceProd, prod)
SHARDWRIGHT_REDUCTION(ReduceAny, any)
SHARDWRIGHT_REDUCTION(ReduceAll, all)
SHARDWRIGHT_REDUCTION(LogSumExp, logsumexp)
SHARDWRIGHT_SPREAD(ReduceVar, var)
SHARDWRIGHT_SPREAD(ReduceStd, std)
SHARDWRIGHT_SEARCH(Argmax, argmax)
SHARDWRIGHT_SEARCH(Argmin, argmin)

// The p-norm of the elements along `axes`. `p` is above 0, and may be infinite.
struct LpNorm : Primitive {
  explicit LpNorm(double p = 2, const Axes& axes = {}, bool keepdims = false)
      : Primitive("LpNorm", {{"p", p}, {"axes", axes}, {"keepdims", keepdims}}) {}
};
inline Tensor norm(const Operand& x, double p = 2, const Axes& axes = {}, bool keepdims = false) {
  return LpNorm(p, axes, keepdims)(x);
}

// `exclusive` leaves each element out of its own sum, and `reverse` sums from the end.
struct CumSum : Primitive {
  explicit CumSum(int64_t axis, bool exclusive = false, bool reverse = false)
      : Primitive("CumSum", {{"axis", axis}, {"exclusive", exclusive}, {"reverse", reverse}}) {}
};
inline Tensor cumsum(const Operand& x, int64_t axis) { return CumSum(axis)(x); }

#undef SHARDWRIGHT_REDUCTION
#undef SHARDWRIGHT_SPREAD
#undef SHARDWRIGHT_SEARCH

}  // namespace shardwright::ops
