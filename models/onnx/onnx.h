// ONNX models and operators as graphs. docs/onnx.md is their manual.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace shardwright::internal::onnx {
struct File;
}  // namespace shardwright::internal::onnx

namespace shardwright::onnx {

struct LoadOptions {
  // Each fixes its input's open dimensions. An input that is itself a shape, an axis or a count
  // keeps its example's value for good.
  Arrays example_inputs = {};
  // The sizes of open dimensions, by their names in the file.
  std::map<std::string, int64_t> dims = {};
  // For inputs whose batch is not where `load` would guess.
  std::map<std::string, std::optional<int>> batch_dims = {};
  // The next four are shell patterns. The weights of the file's source train, unless `frozen` names
  // them, and so does whatever `trainable` names. Where the file does not show what a tensor was,
  // planning with an optimizer is a PlanError until one of the two names it.
  std::vector<std::string> frozen = {};
  std::vector<std::string> trainable = {};
  // Likewise for equal tensors that may be one weight or several. `tied` wins.
  std::vector<std::string> tied = {};
  std::vector<std::string> untied = {};
  uint64_t seed = 0;
  // Shell patterns for nodes. Those in `detached` pass no gradient. Where the file hints that a
  // node's gradient was not its operator's, training is refused until one of the two names it.
  std::vector<std::string> detached = {};
  std::vector<std::string> differentiable = {};
};

class Model {
 public:
  // Writes the file that was loaded, with these values for its initialisers. Weights that its
  // exporter merged are stored apart. Parameters that were added to the graph later are left out.
  void save(const std::filesystem::path& path, const Arrays& values = {}) const;

  Graph graph;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;

 private:
  friend Model load(const std::filesystem::path& path, const LoadOptions& options, Location at);

  std::shared_ptr<const internal::onnx::File> file_;
};

// Whatever cannot be imported is a ValueError.
Model load(const std::filesystem::path& path, const LoadOptions& options = {},
           Location at = Location());

// An operator as one opset defines it.
struct Schema {
  struct Parameter {
    std::string name;
    std::string type;  // Parameters of one type have one element type.
    std::vector<DType> dtypes;
    bool optional = false;
    bool variadic = false;
  };
  struct Attribute {
    std::string kind;  // As "int", "floats" or "graph".
    bool required = false;
    std::optional<Attr> fallback;
  };

  std::string name;
  int64_t since = 0;
  std::vector<Parameter> inputs;
  std::vector<Parameter> outputs;
  std::map<std::string, Attribute> attributes;
};

int64_t latest_opset();
// Each supported operator, and the first opset in which it is.
std::map<std::string, int64_t> operators();
// One that is not supported is a ValueError.
const Schema& schema(const std::string& op, int64_t opset = latest_opset());

// One use of an operator. An empty tensor is an input that is left out.
struct Node {
  std::string op;
  std::vector<Tensor> inputs;
  Attrs attributes = {};
  size_t outputs = 1;
  int64_t opset = latest_opset();
  std::string name = {};
};

// Adds the ops that the node expands into. An input that is a shape must be a constant.
std::vector<Tensor> apply(const Node& node, Location at = Location());
// Why `apply` would refuse it, or nothing. The graph stays as it is.
std::string check_op(const Node& node);

}  // namespace shardwright::onnx
