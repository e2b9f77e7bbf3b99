// Values that importing must know: shapes, axes, counts and conditions.
#pragma once

#include <map>

#include "core/graph/graph.h"
#include "core/op/op.h"

namespace shardwright::internal::onnx {

// The most elements of an input or a parameter that may be taken for a shape.
constexpr int64_t kShapeLike = 64;

// The array may be empty. A lone number is stored in its node.
Tensor constant_of(const Graph& graph, const Array& value);
Tensor filled(const Graph& graph, const Shape& shape, double value, DType dtype);

class Constants {
 public:
  // What a value may be computed from.
  enum class From : uint8_t {
    kConstants,
    kExamples,  // Also small inputs, which are then fixed, and small parameters, which are frozen.
  };

  // With no `examples`, the graph is a user's own, and nothing in it is fixed or frozen.
  Constants(std::shared_ptr<Ir> ir, const Arrays* examples)
      : ir_(std::move(ir)), examples_(examples) {}

  // Whether it is computed from constants alone, and by way of nothing large.
  bool is_cheap(const Tensor& tensor);
  // A ValueError says what else it depends on.
  Array value_of(const Tensor& tensor, From from);

 private:
  Array source_value(Node& node, From from);

  std::shared_ptr<Ir> ir_;
  const Arrays* examples_;
  std::vector<bool> cheap_;     // For each value so far.
  std::map<int, Array> known_;  // Of cheap values.
};

// The graph without the nodes that neither `outputs` nor `inputs` need. Both are renumbered.
Graph pruned(const Graph& graph, Tensors& inputs, Tensors& outputs);

}  // namespace shardwright::internal::onnx
