// A value in a graph.
#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "core/base/error.h"
#include "core/base/types.h"

namespace shardwright {

namespace internal {
struct Ir;
struct TensorAccess;
}  // namespace internal

class Primitive;
struct Operand;

// Dimensions to reduce; negative ones count from the end. None means all.
using Axes = std::vector<int64_t>;

// A cheap handle, which keeps its graph alive.
class Tensor {
 public:
  Tensor() = default;

  // False for a default-constructed tensor, on which every other call is a ValueError.
  explicit operator bool() const { return ir_ != nullptr; }

  Shape shape() const;
  DType dtype() const;
  int64_t ndim() const;
  std::string name() const;

  // The primitive that made this tensor, to be marked. For a parameter it has one input: itself.
  Primitive primitive() const;

  Tensor sum(const Axes& axes = {}, bool keepdims = false, Location at = Location()) const;
  Tensor mean(const Axes& axes = {}, bool keepdims = false, Location at = Location()) const;
  Tensor max(const Axes& axes = {}, bool keepdims = false, Location at = Location()) const;
  Tensor min(const Axes& axes = {}, bool keepdims = false, Location at = Location()) const;
  Tensor prod(const Axes& axes = {}, bool keepdims = false, Location at = Location()) const;
  Tensor any(const Axes& axes = {}, bool keepdims = false, Location at = Location()) const;
  Tensor all(const Axes& axes = {}, bool keepdims = false, Location at = Location()) const;
  // With no axis, the index counts all elements in row-major order.
  Tensor argmax(std::optional<int64_t> axis = {}, bool keepdims = false,
                Location at = Location()) const;
  Tensor argmin(std::optional<int64_t> axis = {}, bool keepdims = false,
                Location at = Location()) const;
  // One size may be -1.
  Tensor reshape(const Shape& shape, Location at = Location()) const;
  // Dimension i of the result is dimension `order[i]`. With no order, they are reversed.
  Tensor transpose(const std::vector<int64_t>& order = {}, Location at = Location()) const;
  Tensor astype(DType dtype, Location at = Location()) const;
  // The same value, through which no gradient flows.
  Tensor detach(Location at = Location()) const;

  // These methods are the functions of the same names in `ops`.
  Tensor equal(const Operand& other) const;
  Tensor not_equal(const Operand& other) const;
  Tensor less(const Operand& other) const;
  Tensor less_equal(const Operand& other) const;
  Tensor greater(const Operand& other) const;
  Tensor greater_equal(const Operand& other) const;
  Tensor eq(const Operand& other) const { return equal(other); }
  Tensor ne(const Operand& other) const { return not_equal(other); }
  Tensor lt(const Operand& other) const { return less(other); }
  Tensor le(const Operand& other) const { return less_equal(other); }
  Tensor gt(const Operand& other) const { return greater(other); }
  Tensor ge(const Operand& other) const { return greater_equal(other); }

 private:
  friend struct internal::TensorAccess;
  Tensor(std::shared_ptr<internal::Ir> ir, int value) : ir_(std::move(ir)), value_(value) {}

  std::shared_ptr<internal::Ir> ir_;
  int value_ = 0;
};

// A tensor or a number, where an op takes either. A number takes the type of the tensor beside it.
struct Operand {
  // NOLINTBEGIN(google-explicit-constructor): converting is this type's purpose.
  Operand(Tensor tensor, Location at = Location()) : value(std::move(tensor)), location(at) {}
  template <std::same_as<bool> T>
  Operand(T number, Location at = Location()) : value(number), location(at) {}
  template <std::integral T>
  requires(!std::same_as<T, bool>) Operand(T number, Location at = Location())
      : value(static_cast<int64_t>(number)), location(at) {
    if (number > 0 && static_cast<int64_t>(number) < 0) value = static_cast<uint64_t>(number);
  }
  template <std::floating_point T>
  Operand(T number, Location at = Location()) : value(static_cast<double>(number)), location(at) {}
  // NOLINTEND(google-explicit-constructor)

  // A number is a uint64_t only if an int64_t cannot hold the number.
  std::variant<Tensor, bool, int64_t, uint64_t, double> value;
  Location location;
};

// Element by element, broadcasting as NumPy does. `/` gives a float, and `%` has the divisor's
// sign.
Tensor operator-(const Operand& x);
Tensor operator~(const Operand& x);
Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
Tensor operator/(const Operand& a, const Operand& b);
Tensor operator%(const Operand& a, const Operand& b);
Tensor operator&(const Operand& a, const Operand& b);
Tensor operator|(const Operand& a, const Operand& b);
Tensor operator^(const Operand& a, const Operand& b);
Tensor operator<(const Operand& a, const Operand& b);
Tensor operator<=(const Operand& a, const Operand& b);
Tensor operator>(const Operand& a, const Operand& b);
Tensor operator>=(const Operand& a, const Operand& b);

}  // namespace shardwright
