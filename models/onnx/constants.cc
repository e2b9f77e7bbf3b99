#include "models/onnx/constants.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/base/random.h"
#include "core/expr/evaluate.h"
#include "core/ops/structure.h"

namespace shardwright::internal::onnx {
namespace {

constexpr int64_t kMostEvaluated = 1 << 14;

using Values = std::map<int, Array>;

void evaluate_node(const Ir& ir, const Node& node, Values& values) {
  if (!node.body && node.op->composite_fn) {
    const Decomposed decomposed = decompose_alone(*node.op, ir.types(node.inputs), node.attrs);
    Values inner;
    for (const int input : node.inputs) inner.emplace(inner.size(), values.at(input));
    for (const Node& part : std::span(decomposed.ir->nodes).subspan(node.inputs.size()))
      evaluate_node(*decomposed.ir, part, inner);
    for (size_t k = 0; k < node.outputs.size(); ++k)
      values[node.outputs[k]] = inner.at(decomposed.outputs[k]);
    return;
  }
  if (node.op->name == "Reshape") {
    const auto& [dtype, shape] = ir.type(node.outputs[0]);
    values[node.outputs[0]] = Array::from_bytes(dtype, shape, values.at(node.inputs[0]).bytes());
    return;
  }
  if (!node.body)
    throw ValueError(fmt::format("it depends on a {}, which cannot be computed while importing",
                                 node.origin.op));
  Call call{.body = *node.body};
  Operands operands;
  for (const int input : node.inputs) {
    call.inputs.push_back(dense_view(0, ir.type(input)));
    operands.inputs.push_back(values.at(input).bytes().data());
  }
  for (const int output : node.outputs) {
    call.outputs.push_back(dense_view(0, ir.type(output)));
    operands.outputs.push_back(
        (values[output] = Array(ir.type(output).dtype, ir.type(output).shape)).bytes().data());
  }
  evaluate(call, operands);
}

// The nodes that `values` come from, in order, as far back as the values that `stops` accepts.
std::set<int> ancestors(const Ir& ir, std::vector<int> values,
                        const std::function<bool(int)>& stops) {
  std::set<int> nodes;
  while (!values.empty()) {
    const int value = values.back();
    values.pop_back();
    if (stops(value) || !nodes.insert(ir.values[value].node).second) continue;
    values.insert(values.end(), ir.producer(value).inputs.begin(), ir.producer(value).inputs.end());
  }
  return nodes;
}

}  // namespace

Tensor filled(const Graph& graph, const Shape& shape, double value, DType dtype) {
  Shape least = shape;
  std::ranges::replace(least, 0, 1);
  const Tensor full = graph.full(least, value, dtype);
  return least == shape ? full : ops::strided_slice(full, Shape(shape.size()), shape);
}

Tensor constant_of(const Graph& graph, const Array& value) {
  constexpr double kExact = 0x1p53;
  if (value.size() == 0) return filled(graph, value.shape(), 0, value.dtype());
  const bool is_number =
      value.size() == 1 && (is_float(value.dtype()) || std::abs(value.get(0)) < kExact);
  return is_number ? graph.full(value.shape(), value.get(0), value.dtype()) : graph.constant(value);
}

bool Constants::is_cheap(const Tensor& tensor) {
  while (cheap_.size() < ir_->values.size()) {
    const auto value = static_cast<int>(cheap_.size());
    const Node& node = ir_->producer(value);
    cheap_.push_back(
        element_count(ir_->type(value).shape) <= kShapeLike && !node.op->is(kRandom) &&
        (!node.op->is(kSource) || node.op->name == "Constant") &&
        std::ranges::all_of(node.inputs, [&](int input) -> bool { return cheap_[input]; }));
  }
  return cheap_[TensorAccess::value(tensor)];
}

Array Constants::source_value(Node& node, From from) {
  const std::string& name = node.origin.name;
  const TensorType& type = ir_->type(node.outputs[0]);
  if (node.op->name == "Constant") return *ir_->arrays.at(name);
  const bool is_input = node.op->name == "Input";
  if (from == From::kConstants || examples_ == nullptr || element_count(type.shape) > kShapeLike) {
    throw ValueError(fmt::format("it depends on the data in the {} \"{}\"",
                                 is_input ? "input" : "parameter", name));
  }
  if (!is_input) {
    if (node.op->name == "Parameter") node.attrs["trainable"] = false;
    return *ir_->arrays.at(name);
  }
  const auto example = examples_->find(name);
  if (example == examples_->end())
    throw ValueError(
        fmt::format("it depends on the input \"{}\". Give that a value in example_inputs", name));
  Array value = example->second.cast(type.dtype);
  node.attrs["fixed"] =
      is_float(type.dtype) ? Attr(value.values()) : Attr(value.values_as<int64_t>());
  node.attrs["batch_dim"] = int64_t{-1};
  return value;
}

Array Constants::value_of(const Tensor& tensor, From from) {
  Values values;
  const auto is_known = [&](int value) {
    if (known_.contains(value)) values[value] = known_.at(value);
    return known_.contains(value);
  };
  const std::set<int> nodes = ancestors(*ir_, {TensorAccess::value(tensor)}, is_known);
  for (const int n : nodes) {
    Node& node = ir_->nodes[n];
    if (node.op->is(kSource)) values[node.outputs[0]] = source_value(node, from);
  }
  for (const int n : nodes) {
    const Node& node = ir_->nodes[n];
    if (node.op->is(kSource)) continue;
    if (node.op->is(kRandom) || element_count(ir_->type(node.outputs[0]).shape) > kMostEvaluated)
      throw ValueError(fmt::format("it depends on a tensor that is random, or has over {} elements",
                                   kMostEvaluated));
    evaluate_node(*ir_, node, values);
  }
  const Array& result = values.at(TensorAccess::value(tensor));
  if (is_cheap(tensor)) known_[TensorAccess::value(tensor)] = result;
  return result;
}

Graph pruned(const Graph& graph, Tensors& inputs, Tensors& outputs) {
  const Ir& whole = *GraphAccess::ir(graph);
  std::vector<int> roots = values_of(outputs);
  for (const Tensor& input : inputs) roots.push_back(TensorAccess::value(input));
  const Graph made(whole.seed);
  const std::shared_ptr<Ir>& ir = GraphAccess::ir(made);
  std::vector<int> moved(whole.values.size());
  for (const int n : ancestors(whole, roots, [](int) { return false; })) {
    Node node = whole.nodes[n];
    const std::vector<int> old = node.outputs;
    for (int& input : node.inputs) input = moved[input];
    if (const auto given = whole.arrays.find(node.origin.name);
        given != whole.arrays.end() && node.op->is(kSource))
      ir->arrays.insert(*given);
    node.origin.key = node.op->is(kSource)
                          ? node.origin.key
                          : random_key(whole.seed, fmt::format("${}", ir->nodes.size()));
    const std::vector<int> now = ir->append(std::move(node), whole.types(old));
    for (size_t k = 0; k < old.size(); ++k) moved[old[k]] = now[k];
  }
  for (Tensors* list : {&inputs, &outputs}) {
    for (Tensor& tensor : *list)
      tensor = TensorAccess::make(ir, moved[TensorAccess::value(tensor)]);
  }
  return made;
}

}  // namespace shardwright::internal::onnx
