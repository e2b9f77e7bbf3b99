// Integers that stand for floats. Their products are summed in float64, which is exact.
//
// A QuantizeLinear and its DequantizeLinear are fake quantisation, as in quantisation-aware
// training, and have its straight-through gradient: rounding passes a gradient on, and saturation
// stops it. An integer carries no gradient, so DequantizeLinear reads the floats that its input was
// cast from.
#include <algorithm>

#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

// A scale or a zero point, for the whole of x, for each place along `axis`, or for each block.
Tensor along_input(Use& n, const Tensor& numbers, const Tensor& x) {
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

// The attribute of a Cast whose input holds a quantiser's integers as floats, with their gradient.
constexpr const char* kQuantises = "quantises";

// What `saturated` gives, by a Cast that `as_floats` can undo.
Tensor fake_quantised(const Tensor& steps, const Operand& zero, DType dtype) {
  require(is_integer(dtype), "only integers are supported as its result");
  const Tensor level = apply("StraightThrough", {ops::round(steps).detach(), steps}) + zero;
  const int64_t lowest = lowest_of(dtype);
  const uint64_t highest = highest_of(dtype);
  const Tensor bounded =
      ops::where(level < lowest, lowest, ops::where(level > highest, highest, level));
  return apply("Cast", {bounded}, {{"dtype", dtype}, {kQuantises, true}});
}

// Whether each element of the node's result is one of an input of the same type.
bool only_moves(const Node& node) {
  static const std::set<std::string> kOps = {
      "BroadcastTo", "Cast",    "Concat", "ExpandDims", "Flatten",      "Identity", "MaxPool",
      "Narrow",      "Reshape", "Select", "Squeeze",    "StridedSlice", "Transpose"};
  return kOps.contains(node.op->name);
}

// Integers as float32. Those that come from quantisers, through nodes that only move them, are
// taken from before the quantisers' casts and moved again.
Tensor as_floats(const Tensor& integers) {
  const std::shared_ptr<Ir>& ir = TensorAccess::ir(integers);
  const auto is_integers = [&](int value) { return ir->type(value).dtype == integers.dtype(); };
  std::set<int> path;
  for (std::vector<int> left = {TensorAccess::value(integers)}; !left.empty();) {
    const int value = left.back();
    left.pop_back();
    const Node& node = ir->producer(value);
    if (is_integers(value) && only_moves(node) && node.outputs[0] == value &&
        path.insert(value).second)
      left.insert(left.end(), node.inputs.begin(), node.inputs.end());
  }
  std::map<int, Tensor> floats;
  const auto as_float32 = [&](int value) {
    return floats.contains(value) ? floats.at(value)
                                  : TensorAccess::make(ir, value).astype(DType::kFloat32);
  };
  for (const int value : path) {
    // Not a reference, as the list of nodes grows.
    const Node node = ir->producer(value);
    if (node.attrs.contains(kQuantises)) {
      floats[value] = converted(TensorAccess::make(ir, node.inputs[0]), DType::kFloat32);
    } else if (std::ranges::any_of(node.inputs, [&](int x) { return floats.contains(x); })) {
      Tensors inputs;
      for (const int x : node.inputs)
        inputs.push_back(is_integers(x) ? as_float32(x) : TensorAccess::make(ir, x));
      floats[value] =
          node.op->name == "Cast" ? inputs[0] : apply(node.op->name, inputs, node.attrs);
    }
  }
  return as_float32(TensorAccess::value(integers));
}

DType type_in(Use& n, const char* name, DType fallback) {
  const auto number = n.get<int64_t>(name, 0);
  return number == 0 ? fallback : dtype_numbered(number);
}

Tensor quantised(Use& n) {
  n.ignore("saturate");
  const DType precision = type_in(n, "precision", as_float(n[1].dtype()));
  const Tensor steps =
      converted(n[0], precision) / converted(along_input(n, n[1], n[0]), precision);
  const DType dtype = type_in(n, "output_dtype", n.has(2) ? n[2].dtype() : DType::kUInt8);
  return fake_quantised(converted(steps, widen(precision)),
                        n.has(2) ? Operand(along_input(n, n[2], n[0])) : 0, dtype);
}

Tensor dequantised(Use& n) {
  const Tensor x = as_floats(n[0]);
  const Tensor y = (n.has(2) ? x - along_input(n, n[2], x) : x) * along_input(n, n[1], x);
  return converted(y, type_in(n, "output_dtype", n[1].dtype()));
}

Tensors dynamically_quantised(Use& n) {
  const Tensor lowest = ops::minimum(n[0].min(), 0);
  const Tensor range = ops::maximum(n[0].max(), 0) - lowest;
  const Tensor scale = ops::where(range > 0, range / UINT8_MAX, 1).detach();
  const Tensor zero = saturated(-lowest / scale, 0, DType::kUInt8);
  return {fake_quantised(n[0] / scale, zero, DType::kUInt8), scale, zero};
}

// A list of numbers has one for each place along `axis` of x.
Tensor beside(const Tensor& numbers, const Tensor& x, int64_t axis) {
  const bool is_list = numbers.ndim() == 1 && numbers.shape()[0] > 1;
  return is_list ? along_axis(numbers, checked_axis(axis, x.ndim()), x) : numbers;
}

Tensor minus_zero_point(const Use& n, size_t slot, size_t zero, int64_t axis) {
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

std::vector<int> quantised_for_good(const Ir& ir) {
  // A quantiser's integers are needed if a float is computed from them. A comparison does not
  // count.
  std::vector<bool> needed(ir.values.size());
  std::vector<int> floats;
  for (auto node = ir.nodes.rbegin(); node != ir.nodes.rend(); ++node) {
    const auto is_needed = [&](int value) {
      const DType dtype = ir.type(value).dtype;
      return is_float(dtype) || (is_integer(dtype) && needed[value]);
    };
    if (std::ranges::none_of(node->outputs, is_needed)) continue;
    for (const int input : node->inputs) needed[input] = true;
    if (node->attrs.contains(kQuantises)) floats.push_back(node->inputs[0]);
  }
  return floats;
}

void declare_quantisation(Operators& add) {
  add("QuantizeLinear", quantised);
  add("DequantizeLinear", dequantised);
  add("DynamicQuantizeLinear", dynamically_quantised);
  add("MatMulInteger", [](Use& n) {
    return ops::matmul(minus_zero_point(n, 0, 2, -2), minus_zero_point(n, 1, 3, -1))
        .astype(DType::kInt32);
  });
  add("ConvInteger", [](Use& n) {
    return ops::round(convolved(n, {minus_zero_point(n, 0, 2, 1), minus_zero_point(n, 1, 3, 0)}))
        .astype(DType::kInt32);
  });
  add("QLinearMatMul", [](Use& n) {
    return requantised(n, ops::matmul(minus_zero_point(n, 0, 2, -2), minus_zero_point(n, 3, 5, -1)),
                       -2, -1);
  });
  add("QLinearConv", [](Use& n) {
    return requantised(
        n,
        ops::round(convolved(n, {minus_zero_point(n, 0, 2, 1), minus_zero_point(n, 3, 5, 0),
                                 n.has(8) ? n[8] : Tensor()})),
        1, 1);
  });
}

}  // namespace shardwright::internal::onnx
