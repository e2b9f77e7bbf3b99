#include "core/graph/graph.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <span>

#include "core/graph/marks.h"
#include "core/op/op.h"

namespace shardwright {

using internal::builtin_op;
using internal::SourceKind;
using internal::TensorAccess;

namespace {

std::string title(std::string_view op, const std::string& name, Location at) {
  return describe(internal::Origin{.name = name, .op = std::string(op), .location = at});
}

std::vector<Tensor> sources_of_kind(const std::shared_ptr<internal::Ir>& ir, SourceKind kind) {
  std::vector<Tensor> found;
  for (const internal::Node& node : ir->nodes) {
    if (node.op->is(kind)) found.push_back(TensorAccess::make(ir, node.outputs[0]));
  }
  return found;
}

// The outputs that the user was given.
std::span<const int> visible_outputs(const internal::Node& node) {
  return {node.outputs.data(), node.outputs.size() - node.op->saved};
}

}  // namespace

Graph::Scope::Scope(const Graph& graph, const std::string& name)
    : ir_(graph.ir_), outer_(ir_->scope), outer_layer_(ir_->layer) {
  if (!name.empty()) ir_->scope += name + ".";
}

Graph::Scope::Scope(const Graph& graph, const std::string& name, const Layer& layer)
    : Scope(graph, name) {
  ir_->layers.push_back({internal::LayerAccess::marks(layer), outer_layer_});
  ir_->layer = static_cast<int>(ir_->layers.size()) - 1;
}

Graph::Scope::~Scope() {
  ir_->scope = std::move(outer_);
  ir_->layer = outer_layer_;
}

Graph::Graph(uint64_t seed) : ir_(std::make_shared<internal::Ir>()) { ir_->seed = seed; }

Graph Graph::of(const Tensor& tensor) { return Graph(TensorAccess::ir(tensor)); }

uint64_t Graph::seed() const { return ir_->seed; }

Tensor Graph::add_source(std::string_view op, const std::string& name, Attrs attrs,
                         Location at) const {
  if (!internal::is_free_name(name)) {
    throw ValueError(title(op, name, at) +
                     ": a name must not be empty, hold '$', or end as an optimizer's state does, "
                     "as in :exp_avg, :exp_avg_sq or :momentum_buffer");
  }
  if (const auto taken = ir_->sources.find(name); taken != ir_->sources.end()) {
    throw ValueError(fmt::format("{}: the graph already has that name, from {}. Choose another.",
                                 title(op, name, at),
                                 describe(ir_->producer(taken->second).origin)));
  }
  attrs["name"] = name;
  return internal::apply(ir_, {.op = &builtin_op(op), .attrs = std::move(attrs)}, at)[0];
}

Tensor Graph::input(const std::string& name, const Shape& shape, DType dtype,
                    std::optional<int> batch_dim, Location at) const {
  int64_t dim = -1;
  if (batch_dim && !shape.empty()) {
    dim = *batch_dim < 0 ? *batch_dim + std::ssize(shape) : *batch_dim;
    if (dim < 0 || dim >= std::ssize(shape)) {
      throw ValueError(fmt::format(
          "{}: batch_dim {} is outside the shape {}. Use 0 to {}, or none.",
          title("Input", name, at), *batch_dim, shardwright::to_string(shape), shape.size() - 1));
    }
  }
  return add_source("Input", name, {{"shape", shape}, {"dtype", dtype}, {"batch_dim", dim}}, at);
}

Tensor Graph::parameter(const std::string& name, const Shape& shape, const init::Initializer& init,
                        bool trainable, Location at) const {
  return parameter(name, shape, DType::kFloat32, init, trainable, at);
}

Tensor Graph::parameter(const std::string& name, const Shape& shape, DType dtype,
                        const init::Initializer& init, bool trainable, Location at) const {
  return add_source("Parameter", name,
                    {{"shape", shape},
                     {"dtype", dtype},
                     {"trainable", trainable},
                     {"init", static_cast<int64_t>(init.kind)},
                     {"offset", init.offset},
                     {"scale", init.scale}},
                    at);
}

Tensor Graph::parameter(const std::string& name, Array value, bool trainable, Location at) const {
  Tensor tensor = add_source(
      "Parameter", name,
      {{"shape", value.shape()}, {"dtype", value.dtype()}, {"trainable", trainable}}, at);
  ir_->arrays[name] = std::make_shared<const Array>(std::move(value));
  return tensor;
}

Tensor Graph::buffer(const std::string& name, Array value, Location at) const {
  Tensor tensor =
      add_source("Buffer", name, {{"shape", value.shape()}, {"dtype", value.dtype()}}, at);
  ir_->arrays[name] = std::make_shared<const Array>(std::move(value));
  return tensor;
}

Tensor Graph::constant(Array value, Location at) const {
  std::string name = fmt::format("$constant{}", ir_->nodes.size());
  while (ir_->sources.contains(name)) name += '_';
  const Attrs attrs = {{"name", name}, {"shape", value.shape()}, {"dtype", value.dtype()}};
  Tensor tensor = internal::apply(ir_, {.op = &builtin_op("Constant"), .attrs = attrs}, at)[0];
  ir_->arrays[name] = std::make_shared<const Array>(std::move(value));
  return tensor;
}

Tensor Graph::full(const Shape& shape, double value, DType dtype, Location at) const {
  const Attrs attrs = {{"shape", shape}, {"value", value}, {"dtype", dtype}};
  return internal::apply(ir_, {.op = &builtin_op("Full"), .attrs = attrs}, at)[0];
}

Tensor Graph::arange(int64_t count, DType dtype, Location at) const {
  const Attrs attrs = {{"count", count}, {"dtype", dtype}};
  return internal::apply(ir_, {.op = &builtin_op("Iota"), .attrs = attrs}, at)[0];
}

Tensor Graph::tensor(std::string_view name) const {
  if (const auto source = ir_->sources.find(name); source != ir_->sources.end()) {
    return TensorAccess::make(ir_, source->second);
  }
  std::vector<int> found;
  for (const internal::Node& node : ir_->nodes) {
    if (internal::name_of(node) != name) continue;
    for (int output : visible_outputs(node)) found.push_back(output);
  }
  if (found.empty()) {
    throw ValueError(
        fmt::format("the graph has no input, parameter, buffer or result named \"{}\"", name));
  }
  if (found.size() > 1) {
    throw ValueError(fmt::format(
        "{} results are named \"{}\". Give the one that you mean a primitive and an instance name "
        "of its own.",
        found.size(), name));
  }
  return TensorAccess::make(ir_, found[0]);
}

std::vector<Tensor> Graph::inputs() const { return sources_of_kind(ir_, SourceKind::kInput); }
std::vector<Tensor> Graph::parameters() const {
  return sources_of_kind(ir_, SourceKind::kParameter);
}
std::vector<Tensor> Graph::buffers() const { return sources_of_kind(ir_, SourceKind::kBuffer); }

std::vector<Tensor> Graph::outputs() const {
  if (!ir_->saved_outputs.empty()) return internal::tensors_of(ir_, ir_->saved_outputs);
  std::vector<bool> used(ir_->values.size());
  std::vector<Tensor> found;
  for (auto node = ir_->nodes.rbegin(); node != ir_->nodes.rend(); ++node) {
    for (int input : node->inputs) used[input] = true;
    for (const auto& [variable, value] : assignments_of(*node)) used[value] = true;
    for (int output : visible_outputs(*node)) {
      if (!used[output] && !node->inputs.empty()) found.push_back(TensorAccess::make(ir_, output));
    }
  }
  return found;
}

std::vector<Primitive> Graph::primitives(const std::string& pattern) const {
  std::vector<Primitive> found;
  for (internal::Node& node : ir_->nodes) {
    const bool is_number =
        node.op->is(SourceKind::kFill) && ir_->type(node.outputs[0]).shape.empty();
    if (!node.op->is(internal::kSource) && !is_number &&
        fnmatch(pattern.c_str(), internal::name_of(node).c_str(), 0) == 0) {
      found.push_back(internal::PrimitiveAccess::of(node));
    }
  }
  return found;
}

std::string Graph::to_string() const { return describe(*ir_); }

}  // namespace shardwright
