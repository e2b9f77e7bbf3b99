// Scalar expressions, from which tensor expressions are made. docs/te.md is their manual.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "core/base/types.h"

namespace shardwright::internal::te {
struct Node;
struct Access;
}  // namespace shardwright::internal::te

namespace shardwright::te {

// How deep an expression may be, counted through the tensors that it reads.
constexpr int kMaxDepth = 2000;

// Types meet as those of graph tensors do, and a number takes the type of what it meets.
class Expr {
 public:
  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
  Expr(T number)  // NOLINT(google-explicit-constructor): a number is an expression.
      : Expr(of_number(std::is_same_v<T, bool>       ? Attr(static_cast<bool>(number))
                       : std::is_floating_point_v<T> ? Attr(static_cast<double>(number))
                       : std::is_signed_v<T>         ? Attr(static_cast<int64_t>(number))
                                                     : Attr(static_cast<uint64_t>(number)))) {}

  DType dtype() const;
  Expr astype(DType dtype) const;

 private:
  friend struct internal::te::Access;
  explicit Expr(std::shared_ptr<const internal::te::Node> node) : node_(std::move(node)) {}
  static Expr of_number(const Attr& number);

  std::shared_ptr<const internal::te::Node> node_;
};

using Exprs = std::vector<Expr>;

// An index of a tensor, of a reduction, or of a loop. It is an int64.
class Axis : public Expr {
 public:
  const std::string& name() const;
  // The range starts at 0. After `lower`, it is as long as the loop that was inferred.
  Range range() const;
  bool is(const Axis& other) const;

 private:
  friend struct internal::te::Access;
  explicit Axis(const Expr& index) : Expr(index) {}
};

using Axes = std::vector<Axis>;

Axis reduce_axis(int64_t extent, std::string name = "k");
Axis reduce_axis(Range range, std::string name = "k");

// The function of that name, which is any of those below, or "add", "less", "floor_divide" and so
// on, as NumPy calls the operators.
Expr call(std::string_view function, const Exprs& args);

inline Expr operator-(const Expr& x) { return call("negative", {x}); }
inline Expr operator!(const Expr& x) { return call("logical_not", {x}); }
inline Expr operator~(const Expr& x) { return call("invert", {x}); }
// `/` gives a float, and `%` has the sign of its divisor, as in Python.
inline Expr operator+(const Expr& a, const Expr& b) { return call("add", {a, b}); }
inline Expr operator-(const Expr& a, const Expr& b) { return call("subtract", {a, b}); }
inline Expr operator*(const Expr& a, const Expr& b) { return call("multiply", {a, b}); }
inline Expr operator/(const Expr& a, const Expr& b) { return call("divide", {a, b}); }
inline Expr operator%(const Expr& a, const Expr& b) { return call("remainder", {a, b}); }
inline Expr operator<(const Expr& a, const Expr& b) { return call("less", {a, b}); }
inline Expr operator<=(const Expr& a, const Expr& b) { return call("less_equal", {a, b}); }
inline Expr operator>(const Expr& a, const Expr& b) { return call("greater", {a, b}); }
inline Expr operator>=(const Expr& a, const Expr& b) { return call("greater_equal", {a, b}); }
inline Expr operator==(const Expr& a, const Expr& b) { return call("equal", {a, b}); }
inline Expr operator!=(const Expr& a, const Expr& b) { return call("not_equal", {a, b}); }
inline Expr operator&(const Expr& a, const Expr& b) { return call("bitwise_and", {a, b}); }
inline Expr operator|(const Expr& a, const Expr& b) { return call("bitwise_or", {a, b}); }
inline Expr operator^(const Expr& a, const Expr& b) { return call("bitwise_xor", {a, b}); }
inline Expr operator&&(const Expr& a, const Expr& b) { return call("logical_and", {a, b}); }
inline Expr operator||(const Expr& a, const Expr& b) { return call("logical_or", {a, b}); }

inline Expr abs(const Expr& x) { return call("abs", {x}); }
inline Expr exp(const Expr& x) { return call("exp", {x}); }
inline Expr expm1(const Expr& x) { return call("expm1", {x}); }
inline Expr log(const Expr& x) { return call("log", {x}); }
inline Expr log1p(const Expr& x) { return call("log1p", {x}); }
inline Expr sqrt(const Expr& x) { return call("sqrt", {x}); }
inline Expr rsqrt(const Expr& x) { return call("rsqrt", {x}); }
inline Expr tanh(const Expr& x) { return call("tanh", {x}); }
inline Expr sigmoid(const Expr& x) { return call("sigmoid", {x}); }
inline Expr erf(const Expr& x) { return call("erf", {x}); }
inline Expr sin(const Expr& x) { return call("sin", {x}); }
inline Expr cos(const Expr& x) { return call("cos", {x}); }
inline Expr tan(const Expr& x) { return call("tan", {x}); }
inline Expr atan(const Expr& x) { return call("atan", {x}); }
inline Expr floor(const Expr& x) { return call("floor", {x}); }
inline Expr ceil(const Expr& x) { return call("ceil", {x}); }
inline Expr round(const Expr& x) { return call("round", {x}); }
inline Expr trunc(const Expr& x) { return call("trunc", {x}); }
inline Expr isnan(const Expr& x) { return call("isnan", {x}); }
inline Expr floor_divide(const Expr& a, const Expr& b) { return call("floor_divide", {a, b}); }
inline Expr pow(const Expr& a, const Expr& b) { return call("pow", {a, b}); }
inline Expr atan2(const Expr& a, const Expr& b) { return call("atan2", {a, b}); }
inline Expr maximum(const Expr& a, const Expr& b) { return call("maximum", {a, b}); }
inline Expr minimum(const Expr& a, const Expr& b) { return call("minimum", {a, b}); }

// A read in a branch need only be in bounds where that branch is taken.
Expr if_then_else(const Expr& condition, const Expr& if_true, const Expr& if_false);
Expr all(const Exprs& conditions);
Expr any(const Exprs& conditions);

// A 16-bit float is accumulated in float32, and bools are counted. NaN wins in an extreme.
Expr reduce_sum(const Expr& value, const Axes& axes);
Expr reduce_max(const Expr& value, const Axes& axes);
Expr reduce_min(const Expr& value, const Axes& axes);

// Makes one tuple of two. Ranks, threads and lanes apply it in any order, so one that is found not
// to be associative and commutative is a ValueError.
using Combine = std::function<Exprs(const Exprs& a, const Exprs& b)>;

// Folds the tuple `values`. `identities` are constants that `combine` leaves any tuple unchanged
// by.
Exprs reduce(const Combine& combine, const Exprs& identities, const Exprs& values,
             const Axes& axes);

}  // namespace shardwright::te
