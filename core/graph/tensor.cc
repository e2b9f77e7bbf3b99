#include "core/graph/tensor.h"

#include "core/graph/marks.h"
#include "core/op/op.h"
#include "core/ops/ops.h"

namespace shardwright {

using internal::TensorAccess;

Shape Tensor::shape() const { return TensorAccess::ir(*this)->type(value_).shape; }
DType Tensor::dtype() const { return TensorAccess::ir(*this)->type(value_).dtype; }
int64_t Tensor::ndim() const { return std::ssize(TensorAccess::ir(*this)->type(value_).shape); }

std::string Tensor::name() const {
  return internal::name_of(TensorAccess::ir(*this)->producer(value_));
}

Primitive Tensor::primitive() const {
  internal::Ir& ir = *TensorAccess::ir(*this);
  return internal::PrimitiveAccess::of(ir.nodes[ir.values[value_].node]);
}

Tensor Tensor::sum(const Axes& axes, bool keepdims, Location at) const {
  return ops::ReduceSum(axes, keepdims)({*this, at});
}

Tensor Tensor::mean(const Axes& axes, bool keepdims, Location at) const {
  return ops::ReduceMean(axes, keepdims)({*this, at});
}

Tensor Tensor::max(const Axes& axes, bool keepdims, Location at) const {
  return ops::ReduceMax(axes, keepdims)({*this, at});
}

Tensor Tensor::min(const Axes& axes, bool keepdims, Location at) const {
  return ops::ReduceMin(axes, keepdims)({*this, at});
}

Tensor Tensor::prod(const Axes& axes, bool keepdims, Location at) const {
  return ops::prod({*this, at}, axes, keepdims);
}

Tensor Tensor::any(const Axes& axes, bool keepdims, Location at) const {
  return ops::any({*this, at}, axes, keepdims);
}

Tensor Tensor::all(const Axes& axes, bool keepdims, Location at) const {
  return ops::all({*this, at}, axes, keepdims);
}

Tensor Tensor::argmax(std::optional<int64_t> axis, bool keepdims, Location at) const {
  return ops::argmax({*this, at}, axis, keepdims);
}

Tensor Tensor::argmin(std::optional<int64_t> axis, bool keepdims, Location at) const {
  return ops::argmin({*this, at}, axis, keepdims);
}

Tensor Tensor::reshape(const Shape& shape, Location at) const {
  return ops::Reshape(shape)({*this, at});
}

Tensor Tensor::transpose(const std::vector<int64_t>& order, Location at) const {
  return ops::Transpose(order)({*this, at});
}

Tensor Tensor::astype(DType dtype, Location at) const { return ops::Cast(dtype)({*this, at}); }

Tensor Tensor::detach(Location at) const { return ops::stop_gradient({*this, at}); }

Tensor Tensor::equal(const Operand& other) const {
  return ops::equal({*this, other.location}, other);
}

Tensor Tensor::not_equal(const Operand& other) const {
  return ops::not_equal({*this, other.location}, other);
}

Tensor Tensor::less(const Operand& other) const {
  return ops::less({*this, other.location}, other);
}

Tensor Tensor::less_equal(const Operand& other) const {
  return ops::less_equal({*this, other.location}, other);
}

Tensor Tensor::greater(const Operand& other) const {
  return ops::greater({*this, other.location}, other);
}

Tensor Tensor::greater_equal(const Operand& other) const {
  return ops::greater_equal({*this, other.location}, other);
}

Tensor operator-(const Operand& x) { return ops::negative(x); }
Tensor operator~(const Operand& x) { return ops::bitwise_not(x); }
Tensor operator+(const Operand& a, const Operand& b) { return ops::add(a, b); }
Tensor operator-(const Operand& a, const Operand& b) { return ops::subtract(a, b); }
Tensor operator*(const Operand& a, const Operand& b) { return ops::multiply(a, b); }
Tensor operator/(const Operand& a, const Operand& b) { return ops::divide(a, b); }
Tensor operator%(const Operand& a, const Operand& b) { return ops::remainder(a, b); }
Tensor operator&(const Operand& a, const Operand& b) { return ops::bitwise_and(a, b); }
Tensor operator|(const Operand& a, const Operand& b) { return ops::bitwise_or(a, b); }
Tensor operator^(const Operand& a, const Operand& b) { return ops::bitwise_xor(a, b); }
Tensor operator<(const Operand& a, const Operand& b) { return ops::less(a, b); }
Tensor operator<=(const Operand& a, const Operand& b) { return ops::less_equal(a, b); }
Tensor operator>(const Operand& a, const Operand& b) { return ops::greater(a, b); }
Tensor operator>=(const Operand& a, const Operand& b) { return ops::greater_equal(a, b); }

}  // namespace shardwright
