// Writing an op's body: a tensor expression over named indices.
#pragma once

#include <vector>

#include "core/base/promotion.h"
#include "core/expr/compute.h"

namespace shardwright::internal {

class Body;

// A term of a body. Arithmetic promotes both sides to one type; a number takes the other side's.
struct Expr {
  Body* body = nullptr;
  int id = 0;

  DType type() const;
};

using Exprs = std::vector<Expr>;

// The shape that `shapes` broadcast to, as in NumPy, or a ValueError.
Shape broadcast_shape(const std::vector<Shape>& shapes);

// `axis` counted from the front, or a ValueError.
int64_t checked_axis(int64_t axis, size_t ndim);

class Body {
 public:
  Body(const std::vector<TensorType>& inputs, const Attrs& attrs, uint64_t key)
      : inputs_(inputs), attrs_(attrs), key_(key) {}

  int input_count() const { return static_cast<int>(inputs_.size()); }
  const Shape& shape(int input) const { return inputs_[input].shape; }
  DType dtype(int input) const { return inputs_[input].dtype; }
  const Attrs& attrs() const { return attrs_; }
  template <typename T>
  const T& get(std::string_view name) const {
    return attr<T>(attrs_, name);
  }

  // A new index. It can be sharded only while it is used as nothing but a plain subscript.
  Expr index(int64_t extent);
  Exprs indices(const Shape& shape);
  // An index's value within the whole tensor, which does not keep it from being sharded.
  Expr position(Expr index);
  Expr key();
  // The row-major place of the element `at` within a whole tensor of this shape.
  Expr place(const Exprs& at, const Shape& shape);
  Expr constant(double value, DType type);
  Expr integer(int64_t value, DType type = DType::kInt64);
  // A bool, int64_t, uint64_t or double as a constant of type `widen(type)`. An integer passes
  // through no double on its way to an integer type, and wraps.
  Expr number(const Attr& value, DType type);

  // An element of an input, widened.
  Expr load(int input, const Exprs& at);
  // An element of an input that broadcasts to the indices `at`, widened.
  Expr load_broadcast(int input, const Exprs& at);
  Expr reduce(Combiner combiner, Expr value, const Exprs& over);
  // Adds an output. Each subscript is an index, or integer(0) for a dimension of size 1.
  void store(const Exprs& at, Expr value, DType type);

  Expr add(Term term);
  const Compute& compute() const { return compute_; }
  const std::vector<TensorType>& outputs() const { return outputs_; }

 private:
  int64_t extent_of(Expr subscript) const;

  const std::vector<TensorType>& inputs_;
  const Attrs& attrs_;
  uint64_t key_;
  Compute compute_;
  std::vector<TensorType> outputs_;
};

Expr cast(Expr x, DType type);
// Rounding leaves an integer as it is. kNot takes any type, and kBitNot a bool too.
Expr unary(Code code, Expr x);
// A comparison of two integers is exact, whatever their types.
Expr binary(Code code, Expr a, Expr b);
Expr select(Expr condition, Expr if_true, Expr if_false);
// A number in the type of `other`.
Expr like(Expr other, double value);

inline Expr operator-(Expr x) { return unary(Code::kNeg, x); }
inline Expr operator+(Expr a, Expr b) { return binary(Code::kAdd, a, b); }
inline Expr operator-(Expr a, Expr b) { return binary(Code::kSub, a, b); }
inline Expr operator*(Expr a, Expr b) { return binary(Code::kMul, a, b); }
inline Expr operator/(Expr a, Expr b) { return binary(Code::kDiv, a, b); }
inline Expr operator<(Expr a, Expr b) { return binary(Code::kLess, a, b); }
inline Expr operator+(Expr a, double b) { return a + like(a, b); }
inline Expr operator*(Expr a, double b) { return a * like(a, b); }
inline Expr operator-(double a, Expr b) { return like(b, a) - b; }
inline Expr operator/(double a, Expr b) { return like(b, a) / b; }

}  // namespace shardwright::internal
