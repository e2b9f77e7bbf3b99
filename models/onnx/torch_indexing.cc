#include "models/onnx/torch_indexing.h"

#include <algorithm>

#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

template <typename T>
const T* attribute_of(const Operation& operation, const std::string& name) {
  const auto found = operation.attributes.find(name);
  return found == operation.attributes.end() ? nullptr : std::get_if<T>(&found->second);
}

class Matcher {
 public:
  explicit Matcher(const Subgraph& graph) {
    for (const Operation& operation : graph.operations) {
      for (const std::string& output : operation.outputs) makers_[output] = &operation;
    }
  }

  std::optional<TorchIndexing> match(const Operation& gather) const {
    if (gather.op != "Gather" || gather.inputs.size() != 2) return std::nullopt;
    const auto* axis = attribute_of<int64_t>(gather, "axis");
    const Operation* flatten = maker(gather.inputs[0], "Flatten", 1);
    if (flatten == nullptr || (axis != nullptr && *axis != 0)) return std::nullopt;
    const auto* count = attribute_of<int64_t>(*flatten, "axis");
    if (count == nullptr || *count < 2 || *count > kMaxDimensions) return std::nullopt;

    // The sum is ((k + j * size2) + i * (size2 * size1)), so the first index is outermost.
    TorchIndexing found{flatten->inputs[0], {}};
    std::string rest = gather.inputs[1];
    std::string stride;
    while (std::ssize(found.indices) + 1 < *count) {
      const Operation* sum = maker(rest, "Add", 2);
      const Operation* product = sum == nullptr ? nullptr : maker(sum->inputs[1], "Mul", 2);
      if (product == nullptr) return std::nullopt;
      found.indices.push_back(product->inputs[0]);
      stride = product->inputs[1];
      rest = sum->inputs[0];
    }
    found.indices.push_back(rest);
    return is_exporters_size(stride) ? std::optional(found) : std::nullopt;
  }

 private:
  const Operation* maker(const std::string& value, std::string_view op, size_t inputs) const {
    const auto found = makers_.find(value);
    const bool fits =
        found != makers_.end() && found->second->op == op && found->second->inputs.size() == inputs;
    return fits ? found->second : nullptr;
  }

  // The exporter takes a size as a list of one. A size in the module's own arithmetic is a scalar.
  bool is_exporters_size(const std::string& value) const {
    const Operation* gather = maker(value, "Gather", 2);
    if (gather == nullptr || maker(gather->inputs[0], "Shape", 1) == nullptr) return false;
    const Operation* constant = maker(gather->inputs[1], "Constant", 0);
    const Stored* dim = constant == nullptr ? nullptr : attribute_of<Stored>(*constant, "value");
    return dim != nullptr && dim->array && dim->array->shape() == Shape{1};
  }

  std::map<std::string_view, const Operation*> makers_;
};

}  // namespace

std::map<const Operation*, TorchIndexing> find_torch_indexing(const Subgraph& graph) {
  const Matcher matcher(graph);
  std::map<const Operation*, TorchIndexing> all;
  for (const Operation& operation : graph.operations) {
    if (auto found = matcher.match(operation)) all[&operation] = std::move(*found);
  }
  return all;
}

Tensors inputs_of_gather_nd(const Tensor& table, Tensors indices, const Tensors& flat) {
  Shape shape = table.shape();
  shape.resize(indices.size());
  shape.push_back(flat[0].shape()[1]);
  for (Tensor& index : indices)
    index = ops::broadcast_to(converted(index, DType::kInt64), flat[1].shape());
  return {table.reshape(shape), ops::stack(indices, -1)};
}

}  // namespace shardwright::internal::onnx
