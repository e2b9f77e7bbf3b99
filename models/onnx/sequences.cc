// Each operator is restated as one on tensors, whose expansion checks it and names its nodes.
#include "models/onnx/sequences.h"

#include <fmt/format.h>

#include <algorithm>

namespace shardwright::internal::onnx {
namespace {

constexpr int64_t kOpset = 13;
constexpr int64_t kMostElements = 4096;

class SequenceNode {
 public:
  SequenceNode(const Graph& graph, const Operation& operation, Constants& constants, Location at)
      : graph_(graph), operation_(operation), constants_(constants), at_(at) {}

  Tensors split(const Tensor& x, const Tensor& given) const {
    const int64_t axis = checked_axis(setting("axis", 0), x.ndim());
    const int64_t extent = x.shape()[axis];
    Shape sizes = given ? integers(given) : Shape{1};
    if (!given || given.ndim() == 0) {
      const int64_t each = sizes[0];
      require(each > 0, "its split must be positive");
      sizes.clear();
      for (int64_t left = extent; left > 0 && std::ssize(sizes) <= kMostElements; left -= each)
        sizes.push_back(std::min(each, left));
    }
    require(std::ssize(sizes) <= kMostElements,
            fmt::format("a sequence is past the limit of {} tensors", kMostElements));
    const Tensor listed = constant_of(graph_, Array::of<int64_t>({std::ssize(sizes)}, sizes));
    Tensors parts = as("Split", {x, listed}, {{"axis", axis}}, sizes.size());
    if (given || setting("keepdims", 1) != 0) return parts;
    for (Tensor& part : parts) part = ops::squeeze(part, {axis});
    return parts;
  }

  Tensors element(const Tensors& sequence, const Tensor& position) const {
    const Shape place = integers(position);
    const int64_t count = std::ssize(sequence);
    require(place.size() == 1 && place[0] >= -count && place[0] < count,
            fmt::format("its position must be one number from {} to {}", -count, count - 1));
    return as("Identity", {sequence[(place[0] + count) % count]}, {});
  }

  Tensors joined(Tensors sequence) const {
    require(operation_.attributes.contains("axis"), "it needs the attribute axis");
    const int64_t axis = setting("axis", 0);
    if (setting("new_axis", 0) != 0) {
      for (Tensor& part : sequence) part = ops::expand_dims(part, axis);
    }
    return as("Concat", sequence, {{"axis", axis}});
  }

 private:
  int64_t setting(const std::string& name, int64_t fallback) const {
    const auto found = operation_.attributes.find(name);
    if (found == operation_.attributes.end()) return fallback;
    require(std::holds_alternative<int64_t>(found->second), name + " must be an integer");
    return std::get<int64_t>(found->second);
  }

  Shape integers(const Tensor& tensor) const {
    require(tensor && is_integer(tensor.dtype()), "its second input must hold integers");
    return constants_.value_of(tensor, Constants::From::kExamples).values_as<int64_t>();
  }

  Tensors as(const char* op, const Tensors& inputs, Attributes attributes,
             size_t outputs = 1) const {
    const Operation restated{.op = op,
                             .name = operation_.name,
                             .outputs = std::vector(outputs, operation_.outputs[0]),
                             .attributes = std::move(attributes)};
    return expand(graph_, restated, kOpset, inputs, constants_, {}, at_);
  }

  const Graph& graph_;
  const Operation& operation_;
  Constants& constants_;
  Location at_;
};

}  // namespace

bool makes_sequence(const std::string& op) {
  return op == "SplitToSequence" || op == "SequenceConstruct";
}

bool reads_sequence(const std::string& op) {
  return op == "SequenceAt" || op == "ConcatFromSequence";
}

Tensors expand_sequence_operator(const Graph& graph, const Operation& operation,
                                 const Tensors& sequence, const Tensors& inputs,
                                 Constants& constants, Location at) {
  const SequenceNode node(graph, operation, constants, at);
  const Tensor second = inputs.size() > 1 ? inputs[1] : Tensor();
  try {
    require(operation.outputs.size() == 1, "it must have one output");
    if (operation.op == "SequenceAt") return node.element(sequence, second);
    if (operation.op == "ConcatFromSequence") return node.joined(sequence);
    const bool splits = operation.op == "SplitToSequence";
    require(
        !inputs.empty() && std::all_of(inputs.begin(), splits ? inputs.begin() + 1 : inputs.end(),
                                       [](const Tensor& x) { return static_cast<bool>(x); }),
        "an input is missing");
    return splits ? node.split(inputs[0], second) : inputs;
  } catch (const Error& error) {
    throw ValueError(fmt::format("{} \"{}\": {}", operation.op, operation.name, error.what()));
  }
}

}  // namespace shardwright::internal::onnx
