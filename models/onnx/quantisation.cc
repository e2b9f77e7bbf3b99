// Integers that stand for floats. Their products are summed in float64, which is exact.
#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

// A scale or a zero point, for the whole of x, for each place along `axis`, or for each block.
Tensor spread(Use& n, const Tensor& numbers, const Tensor& x) {
  const auto block = n.get<int64_t>("block_size", 0);
  const auto given = n.get<int64_t>("axis", 1);
  if (element_count(numbers.shape()) == 1) return numbers.reshape({});
  const int64_t axis = checked_axis(given, x.ndim());
  if (block == 0) return along_axis(numbers, axis, x);
  return ops::narrow(ops::repeat_interleave(numbers, block, axis), axis, 0, x.shape()[axis]);
}

Tensor saturated(const Tensor& steps, const Operand& zero, DType dtype) {
  require(is_integer(dtype), "only integers are supported as its result");
  return ops::clip(ops::round(steps) + zero, lowest_of(dtype), highest_of(dtype)).astype(dtype);
}

DType type_in(Use& n, const char* name, DType fallback) {
  const auto number = n.get<int64_t>(name, 0);
  return number == 0 ? fallback : dtype_numbered(number);
}

Tensor quantised(Use& n) {
  n.ignore("saturate");
  const DType precision = type_in(n, "precision", as_float(n[1].dtype()));
  const Tensor steps = converted(n[0], precision) / converted(spread(n, n[1], n[0]), precision);
  const DType dtype = type_in(n, "output_dtype", n.has(2) ? n[2].dtype() : DType::kUInt8);
  return saturated(converted(steps, widen(precision)),
                   n.has(2) ? Operand(spread(n, n[2], n[0])) : 0, dtype);
}

Tensor dequantised(Use& n) {
  const Tensor x = n[0].astype(DType::kFloat32);
  const Tensor y = (n.has(2) ? x - spread(n, n[2], x) : x) * spread(n, n[1], x);
  return converted(y, type_in(n, "output_dtype", n[1].dtype()));
}

Tensors dynamically_quantised(Use& n) {
  const Tensor lowest = ops::minimum(n[0].min(), 0);
  const Tensor range = ops::maximum(n[0].max(), 0) - lowest;
  const Tensor scale = ops::where(range > 0, range / UINT8_MAX, 1);
  const Tensor zero = saturated(-lowest / scale, 0, DType::kUInt8);
  return {saturated(n[0] / scale, zero, DType::kUInt8), scale, zero};
}

// A list of numbers has one for each place along `axis` of x.
Tensor beside(const Tensor& numbers, const Tensor& x, int64_t axis) {
  const bool is_list = numbers.ndim() == 1 && numbers.shape()[0] > 1;
  return is_list ? along_axis(numbers, checked_axis(axis, x.ndim()), x) : numbers;
}

Tensor centred(const Use& n, size_t slot, size_t zero, int64_t axis) {
  const Tensor x = n[slot].astype(DType::kFloat64);
  return n.has(zero) ? x - beside(n[zero], x, axis) : x;
}

// The inputs are a, b and the result, each with its scale and its zero point.
Tensor requantised(const Use& n, const Tensor& sums, int64_t a_axis, int64_t b_axis) {
  const Tensor scale =
      beside(n[1], sums, a_axis) * beside(n[4], sums, b_axis) / beside(n[6], sums, a_axis);
  return saturated(sums * scale, beside(n[7], sums, a_axis), n[7].dtype());
}

}  // namespace

void declare_quantisation(Operators& add) {
  add("QuantizeLinear", quantised);
  add("DequantizeLinear", dequantised);
  add("DynamicQuantizeLinear", dynamically_quantised);
  add("MatMulInteger", [](Use& n) {
    return ops::matmul(centred(n, 0, 2, -2), centred(n, 1, 3, -1)).astype(DType::kInt32);
  });
  add("ConvInteger", [](Use& n) {
    return ops::round(convolved(n, {centred(n, 0, 2, 1), centred(n, 1, 3, 0)}))
        .astype(DType::kInt32);
  });
  add("QLinearMatMul", [](Use& n) {
    return requantised(n, ops::matmul(centred(n, 0, 2, -2), centred(n, 3, 5, -1)), -2, -1);
  });
  add("QLinearConv", [](Use& n) {
    return requantised(n,
                       ops::round(convolved(n, {centred(n, 0, 2, 1), centred(n, 3, 5, 0),
                                                n.has(8) ? n[8] : Tensor()})),
                       1, 1);
  });
}

}  // namespace shardwright::internal::onnx
