#include "core/tensor.h"

#include "core/marks.h"
#include "core/op.h"
#include "core/ops.h"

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

Tensor Tensor::reshape(const Shape& shape, Location at) const {
  return ops::Reshape(shape)({*this, at});
}

Tensor Tensor::transpose(const std::vector<int64_t>& order, Location at) const {
  return ops::Transpose(order)({*this, at});
}

Tensor Tensor::astype(DType dtype, Location at) const { return ops::Cast(dtype)({*this, at}); }

Tensor operator-(const Operand& x) { return ops::Neg()(x); }
Tensor operator+(const Operand& a, const Operand& b) { return ops::Add()(a, b); }
Tensor operator-(const Operand& a, const Operand& b) { return ops::Sub()(a, b); }
Tensor operator*(const Operand& a, const Operand& b) { return ops::Mul()(a, b); }
Tensor operator/(const Operand& a, const Operand& b) { return ops::Div()(a, b); }
Tensor operator<(const Operand& a, const Operand& b) { return ops::Less()(a, b); }
Tensor operator<=(const Operand& a, const Operand& b) { return ops::LessEqual()(a, b); }
Tensor operator>(const Operand& a, const Operand& b) { return ops::Greater()(a, b); }
Tensor operator>=(const Operand& a, const Operand& b) { return ops::GreaterEqual()(a, b); }

}  // namespace shardwright
