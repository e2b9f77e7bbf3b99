// The library `onnx`: its operators, and the steps that every node goes through.
#include "models/onnx/operators.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/graph/marks.h"
#include "core/op/registry.h"

namespace shardwright {
namespace internal::onnx {

void declare_elementwise(Operators& add);
void declare_generators(Operators& add);
void declare_reductions(Operators& add);
void declare_shapes(Operators& add);
void declare_indexing(Operators& add);
void declare_layers(Operators& add);
void declare_images(Operators& add);
void declare_attention(Operators& add);
void declare_recurrent(Operators& add);
void declare_quantisation(Operators& add);
void declare_control(Operators& add);

namespace {

const bool kIsListed = add_builtin_library([] {
  Library library{"onnx", {"blas", "dnn"}};
  for (const auto& [name, unused] : all_operators())
    library.nodes.push_back({.name = name, .expansions = {{"composed"}}});
  return library;
});

// Our ops' errors begin with the line that applied them, which here is no user's.
std::string without_title(const std::string& message) {
  const size_t line = message.find(": ");
  const bool has_title =
      line != std::string::npos && message.find(' ') > line && message.find(':') < line;
  const size_t title = has_title ? message.find(": ", line + 2) : std::string::npos;
  return title == std::string::npos ? message : message.substr(title + 2);
}

// The first matmul, or else the last node that does more than to move or convert elements.
Node* main_of(std::span<Node> nodes) {
  const auto weight = [](const Node& node) {
    if (node.inputs.empty()) return 0;
    return node.op->is(kMatrix) ? 4 : node.op->name == "Cast" ? 1 : node.op->is(kFree) ? 2 : 3;
  };
  Node* main = nullptr;
  for (Node& node : nodes) {
    if (weight(node) >= (main == nullptr ? 1 : weight(*main) + (main->op->is(kMatrix) ? 1 : 0)))
      main = &node;
  }
  return main;
}

void name_nodes(Ir& ir, size_t first, const std::string& name, bool has_graphs, Location at) {
  const std::span<Node> nodes = std::span(ir.nodes).subspan(first);
  const Node* main = has_graphs ? nullptr : main_of(nodes);
  for (Node& node : nodes) {
    const bool is_named =
        node.origin.location.file == at.file && node.origin.location.line == at.line;
    node.origin.location = at;
    if (is_named || node.op->is(kSource) || name.empty()) continue;
    node.origin.name = ir.scope + (&node == main ? name
                                                 : fmt::format("{}.{}_{}", name, node.origin.op,
                                                               &node - nodes.data()));
  }
}

}  // namespace

const std::map<std::string, Operator>& all_operators() {
  static const Operators kOperators = [] {
    Operators add;
    for (const auto declare :
         {declare_elementwise, declare_generators, declare_reductions, declare_shapes,
          declare_indexing, declare_layers, declare_images, declare_attention, declare_recurrent,
          declare_quantisation, declare_control}) {
      declare(add);
    }
    return add;
  }();
  return kOperators.all;
}

std::string why_unsupported(const std::string& op, int64_t opset) {
  const auto found = all_operators().find(op);
  if (found == all_operators().end()) return "is not supported";
  if (opset >= found->second.since && find_schema(op, opset) != nullptr) return "";
  return fmt::format("is supported in opsets {} to {}, and not in {}",
                     shardwright::onnx::operators().at(op), shardwright::onnx::latest_opset(),
                     opset);
}

Tensors expand(const Graph& graph, const Operation& operation, int64_t opset, const Tensors& inputs,
               Constants& constants, const Use::Runner& run, Location at) {
  Ir& ir = *GraphAccess::ir(graph);
  const size_t first = ir.nodes.size();
  const Schema& schema = shardwright::onnx::schema(operation.op, opset);
  std::vector<bool> wanted;
  for (const std::string& output : operation.outputs) wanted.push_back(!output.empty());
  Tensors results;
  try {
    const auto types = check_against(schema, inputs, operation.attributes, wanted.size());
    Use use(graph, schema, opset, inputs, operation.attributes, wanted, constants, run);
    use.is_from_pytorch = operation.is_from_pytorch;
    use.padding_row = operation.padding_row;
    results = all_operators().at(operation.op).expand(use);
    use.check_all_read();
    results.resize(wanted.size());
    for (size_t k = 0; k < results.size(); ++k) {
      Tensor& result = results[k];
      if (!wanted[k]) continue;
      require(static_cast<bool>(result), fmt::format("its output {} is not supported here", k));
      if (types[k]) result = converted(result, *types[k]);
      const bool is_computed = !ir.producer(TensorAccess::value(result)).inputs.empty();
      if (is_computed && !is_float(result.dtype()) && constants.is_cheap(result))
        result = constant_of(graph, constants.value_of(result, Constants::From::kConstants));
    }
  } catch (const Error& error) {
    throw ValueError(fmt::format("{}{}: {}", operation.op,
                                 operation.name.empty() ? "" : " \"" + operation.name + "\"",
                                 without_title(error.what())));
  }
  const bool has_graphs =
      schema.attributes.contains("body") || schema.attributes.contains("then_branch");
  name_nodes(ir, first, operation.name, has_graphs, at);
  return results;
}

}  // namespace internal::onnx

namespace onnx {
namespace {

namespace own = internal::onnx;

Graph graph_of(const Node& node) {
  const auto given =
      std::ranges::find_if(node.inputs, [](const Tensor& x) { return static_cast<bool>(x); });
  own::require(given != node.inputs.end(), node.op + " needs a tensor among its inputs");
  for (const Tensor& x : node.inputs)
    own::require(!x || Graph::of(x) == Graph::of(*given),
                 node.op + ": its inputs belong to different graphs");
  return Graph::of(*given);
}

// Python's 1 stands for 1.0, and its empty list for any.
own::Attribute coerced(const Attr& value, const Schema& schema, const std::string& name) {
  const std::string kind = schema.attributes.contains(name) ? schema.attributes.at(name).kind : "";
  if (const auto* one = std::get_if<int64_t>(&value); one != nullptr && kind == "float")
    return static_cast<double>(*one);
  if (const auto* list = std::get_if<Shape>(&value); list != nullptr && kind == "floats")
    return std::vector<double>(list->begin(), list->end());
  return own::as_attribute(value);
}

}  // namespace

std::map<std::string, int64_t> operators() {
  std::map<std::string, int64_t> all;
  for (const auto& [name, supported] : own::all_operators()) {
    int64_t& first = all[name] = supported.since;
    while (first < latest_opset() && own::find_schema(name, first) == nullptr) ++first;
  }
  return all;
}

const Schema& schema(const std::string& op, int64_t opset) {
  const std::string why = own::why_unsupported(op, opset);
  own::require(why.empty(), fmt::format("the ONNX operator {} {}", op, why));
  return *own::find_schema(op, opset);
}

std::vector<Tensor> apply(const Node& node, Location at) {
  constexpr int64_t kMostOutputs = 1 << 16;
  own::Operation operation{.op = node.op, .name = node.name};
  operation.outputs.assign(
      internal::checked_count("outputs", static_cast<int64_t>(node.outputs), 1, kMostOutputs),
      "wanted");
  const Schema& declared = schema(node.op, node.opset);
  for (const auto& [name, value] : node.attributes)
    operation.attributes[name] = coerced(value, declared, name);
  const Graph graph = graph_of(node);
  own::Constants constants(internal::GraphAccess::ir(graph), nullptr);
  return own::expand(graph, operation, node.opset, node.inputs, constants, nullptr, at);
}

std::string check_op(const Node& node) {
  try {
    const auto copy = std::make_shared<internal::Ir>(*internal::GraphAccess::ir(graph_of(node)));
    Node trial = node;
    for (Tensor& x : trial.inputs) {
      if (x) x = internal::TensorAccess::make(copy, internal::TensorAccess::value(x));
    }
    apply(trial);
    return "";
  } catch (const ValueError& error) {
    return error.what();
  }
}

}  // namespace onnx
}  // namespace shardwright
