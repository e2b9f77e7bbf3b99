#include "core/graph.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include "core/body.h"
#include "core/marks.h"
#include "core/op.h"

namespace shardwright {

using internal::builtin_op;
using internal::TensorAccess;

Graph::Scope::Scope(const Graph& graph, const std::string& name)
    : ir_(graph.ir_), outer_(ir_->scope) {
  ir_->scope += name + ".";
}

Graph::Scope::~Scope() { ir_->scope = std::move(outer_); }

Graph::Graph(uint64_t seed) : ir_(std::make_shared<internal::Ir>()) { ir_->seed = seed; }

Tensor Graph::add_source(std::string_view op, const std::string& name, Attrs attrs,
                         Location at) const {
  const std::string what =
      describe(internal::Origin{.name = name, .op = std::string(op), .location = at});
  // The planner's own tensors are named with these two characters.
  if (name.empty() || name.find_first_of("$:") != std::string::npos) {
    throw ValueError(what + ": a name must not be empty, or hold '$' or ':'");
  }
  if (ir_->sources.contains(name)) {
    throw ValueError(what + ": the graph already has an input or a parameter of that name");
  }
  attrs["name"] = name;
  return internal::apply(ir_, {.op = &builtin_op(op), .attrs = std::move(attrs)}, at)[0];
}

Tensor Graph::input(const std::string& name, const Shape& shape, DType dtype,
                    std::optional<int> batch_dim, Location at) const {
  const int64_t dim =
      batch_dim && !shape.empty() ? internal::checked_axis(*batch_dim, shape.size()) : -1;
  return add_source("Input", name, {{"shape", shape}, {"dtype", dtype}, {"batch_dim", dim}}, at);
}

Tensor Graph::parameter(const std::string& name, const Shape& shape, const init::Initializer& init,
                        bool trainable, Location at) const {
  return add_source("Parameter", name,
                    {{"shape", shape},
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

Tensor Graph::full(const Shape& shape, double value, DType dtype, Location at) const {
  const Attrs attrs = {{"shape", shape}, {"value", value}, {"dtype", dtype}};
  return internal::apply(ir_, {.op = &builtin_op("Full"), .attrs = attrs}, at)[0];
}

Tensor Graph::arange(int64_t count, DType dtype, Location at) const {
  const Attrs attrs = {{"count", count}, {"dtype", dtype}};
  return internal::apply(ir_, {.op = &builtin_op("Iota"), .attrs = attrs}, at)[0];
}

Tensor Graph::tensor(std::string_view name) const {
  const auto found = ir_->sources.find(name);
  if (found == ir_->sources.end()) {
    throw ValueError(fmt::format("the graph has no input or parameter named \"{}\"", name));
  }
  return TensorAccess::make(ir_, found->second);
}

std::vector<Tensor> Graph::parameters() const {
  std::vector<Tensor> found;
  for (const internal::Node& node : ir_->nodes) {
    if (node.op->name == "Parameter") found.push_back(TensorAccess::make(ir_, node.outputs[0]));
  }
  return found;
}

std::vector<Primitive> Graph::primitives(const std::string& pattern) const {
  std::vector<Primitive> found;
  for (internal::Node& node : ir_->nodes) {
    if (!node.op->is(internal::kSource) &&
        fnmatch(pattern.c_str(), internal::name_of(node).c_str(), 0) == 0) {
      found.push_back(internal::PrimitiveAccess::of(node));
    }
  }
  return found;
}

std::string Graph::to_string() const { return describe(*ir_); }

}  // namespace shardwright
