#include "core/graph/primitive.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/promotion.h"
#include "core/graph/marks.h"
#include "core/op/op.h"
#include "core/op/settings.h"
#include "core/ops/custom.h"

namespace shardwright {
namespace {

using internal::Ir;
using internal::TensorAccess;

// `train.cc:41: MatMul "down"`, for an error about a call that has no node yet.
std::string primitive_title(const Primitive& primitive, Location at = Location("", 0)) {
  const std::string& name = primitive.instance_name();
  return internal::describe(at) + primitive.name() + (name.empty() ? "" : " \"" + name + "\"");
}

std::optional<Attr> as_number(const Operand& operand) {
  return std::visit(
      []<typename T>(const T& value) -> std::optional<Attr> {
        if constexpr (std::is_same_v<T, Tensor>) {
          return std::nullopt;
        } else {
          return value;
        }
      },
      operand.value);
}

// The graph of the tensors among `inputs`, and the type in which they meet.
std::pair<std::shared_ptr<Ir>, DType> graph_and_type_of(const Primitive& primitive,
                                                        const std::vector<Operand>& inputs) {
  const Location at = inputs.empty() ? Location("", 0) : inputs[0].location;
  std::shared_ptr<Ir> ir;
  DType dtype = DType::kBool;
  for (const Operand& input : inputs) {
    const auto* tensor = std::get_if<Tensor>(&input.value);
    if (tensor == nullptr) continue;
    if (!*tensor) {
      throw ValueError(primitive_title(primitive, at) +
                       ": an input is empty: it was not made by a graph");
    }
    if (ir && ir != TensorAccess::ir(*tensor)) {
      throw ValueError(primitive_title(primitive, at) +
                       ": its inputs belong to different graphs. Make them all in one Graph.");
    }
    ir = TensorAccess::ir(*tensor);
    if (internal::can_promote(dtype, tensor->dtype())) {
      dtype = internal::promote(dtype, tensor->dtype());
    }
  }
  if (!ir)
    throw TypeError(primitive_title(primitive, at) + ": at least one input must be a tensor");
  return {ir, dtype};
}

// A number as a constant of type `beside`, or of a wider type if that cannot hold it.
int add_number(const std::shared_ptr<Ir>& ir, const Attr& number, DType beside, Location at) {
  Attrs attrs = {
      {"shape", Shape()}, {"dtype", internal::constant_type(number, beside)}, {"value", number}};
  return TensorAccess::value(
      internal::apply(ir, {.op = &internal::builtin_op("Full"), .attrs = std::move(attrs)}, at)[0]);
}

// The number that follows the inputs of an op such as LessEqualScalar, if there is one.
std::optional<Attr> trailing_number(const internal::Op& op, const std::vector<Operand>& inputs) {
  if (inputs.size() != op.input_names.size() + 1 || find_setting(op, "other") == nullptr) {
    return std::nullopt;
  }
  return as_number(inputs.back());
}

std::string trace(const Primitive& primitive, const internal::Tracer& tracer,
                  const internal::Types& inputs, Location at) {
  try {
    return tracer(inputs);
  } catch (const ValueError& error) {
    throw ValueError(primitive_title(primitive, at) + ": " + error.what());
  } catch (const TypeError& error) {
    throw TypeError(primitive_title(primitive, at) + ": " + error.what());
  }
}

}  // namespace

Primitive::Primitive(std::string_view op, Attrs attrs)
    : op_(&internal::builtin_op(op)),
      attrs_(std::move(attrs)),
      marks_(std::make_shared<internal::Marks>()) {}

const std::string& Primitive::name() const { return internal::shown_name(*op_, attrs_); }
const std::string& Primitive::instance_name() const { return marks_->instance_name; }
const Strategy& Primitive::in_strategy() const { return marks_->in_strategy; }
const Strategy& Primitive::out_strategy() const { return marks_->out_strategy; }

std::optional<int> Primitive::stage() const {
  return marks_->stage < 0 ? std::nullopt : std::optional(marks_->stage);
}

Primitive Primitive::shard(Strategy in_strategy, Strategy out_strategy) const {
  if (in_strategy.empty() && !out_strategy.empty()) {
    throw ValueError(primitive_title(*this) + ": an out_strategy needs an in_strategy too");
  }
  marks_->in_strategy = std::move(in_strategy);
  marks_->out_strategy = std::move(out_strategy);
  return *this;
}

Primitive Primitive::set_stage(int stage) const {
  if (stage < 0) {
    throw ValueError(
        fmt::format("{}: stages count from 0, so {} is not one", primitive_title(*this), stage));
  }
  marks_->stage = stage;
  return *this;
}

Primitive Primitive::recompute(bool mode) const {
  marks_->recompute = mode;
  return *this;
}

Primitive Primitive::set_expansion(const std::string& name) const {
  internal::check_user_name(name);
  marks_->attrs[internal::kExpansionAttr] = name;
  return *this;
}

Primitive Primitive::set_prim_instance_name(std::string name) const {
  marks_->instance_name = std::move(name);
  return *this;
}

Primitive Primitive::init_prim_io_names(std::vector<std::string> inputs,
                                        std::vector<std::string> outputs) const {
  marks_->input_names = std::move(inputs);
  marks_->output_names = std::move(outputs);
  return *this;
}

Primitive Primitive::add_prim_attr(const std::string& name, Attr value) const {
  if (name.empty()) throw ValueError(primitive_title(*this) + ": an attribute needs a name");
  const internal::Parameter* setting = find_setting(*op_, name);
  if (setting == nullptr) {
    if (attrs_.contains(name) || op_->defaults.contains(name)) {
      throw ValueError(fmt::format("{}: \"{}\" is not a setting, so it cannot be changed",
                                   primitive_title(*this), name));
    }
    marks_->attrs[name] = std::move(value);
    return *this;
  }
  std::optional<Attr> converted = as_attr(setting->kind, value);
  if (!converted) {
    throw TypeError(fmt::format("{}: {} must be {}, but got {}", primitive_title(*this), name,
                                describe(setting->kind), internal::describe({{name, value}})));
  }
  marks_->attrs[setting->target] = std::move(converted);
  return *this;
}

Primitive Primitive::del_prim_attr(const std::string& name) const {
  const internal::Parameter* setting = find_setting(*op_, name);
  if (setting == nullptr) {
    marks_->attrs.erase(name);
  } else if (setting->fallback) {
    marks_->attrs[setting->target] = std::nullopt;
  } else {
    throw ValueError(fmt::format(
        "{}: {} has no default, so it cannot be deleted. Give it another value with add_prim_attr.",
        primitive_title(*this), name));
  }
  return *this;
}

Attrs Primitive::attrs() const {
  Attrs all = with_marked_settings(*op_, attrs_, *marks_);
  for (const auto& [name, value] : marks_->attrs) {
    if (value) all.emplace(name, *value);
  }
  all.insert(op_->defaults.begin(), op_->defaults.end());
  if (attrs_.contains(internal::kNameAttr)) {
    for (const char* own : {internal::kNameAttr, internal::kDefinitionAttr, "dtype"})
      all.erase(own);
  }
  return all;
}

void Primitive::override_check_elim(CheckElim function) const {
  marks_->check_elim = std::move(function);
}

std::optional<Tensor> Primitive::check_elim(const std::vector<Tensor>& inputs) const {
  // This is a copy, as the function may replace itself.
  const CheckElim function = marks_->check_elim;
  return function ? function(inputs) : internal::PrimitiveAccess::builtin_check_elim(*this, inputs);
}

bool Primitive::update_parameter() const {
  return !op_->assigned.empty() || !op_->overwritten.empty();
}

std::vector<Tensor> Primitive::apply(const std::vector<Operand>& inputs) const {
  if (const std::optional<Attr> other = trailing_number(*op_, inputs)) {
    return internal::PrimitiveAccess::with_attrs(*this, {{"other", *other}})
        .apply({inputs.begin(), inputs.end() - 1});
  }
  // A subclass's check_elim expects both inputs.
  if (inputs.size() == 2 && op_->input_names.size() == 2 && op_->input_names[1] == "other" &&
      !as_number(inputs[0]) && as_number(inputs[1]) && !marks_->check_elim) {
    Primitive scalar_form(name() + "Scalar");
    scalar_form.marks_ = marks_;
    return scalar_form.apply(inputs);
  }
  const auto [ir, dtype] = graph_and_type_of(*this, inputs);
  const Location at = inputs[0].location;
  if (op_->is(internal::kSource)) {
    throw TypeError(primitive_title(*this, at) + ": it cannot be applied to tensors");
  }
  internal::Node node{.op = op_, .attrs = with_marked_settings(*op_, attrs_, *marks_)};
  if (!ir->origin) node.marks = marks_;
  for (const Operand& input : inputs) {
    const std::optional<Attr> number = as_number(input);
    node.inputs.push_back(number ? add_number(ir, *number, dtype, input.location)
                                 : TensorAccess::value(std::get<Tensor>(input.value)));
  }
  if (tracer_)
    node.attrs[internal::kDefinitionAttr] = trace(*this, *tracer_, ir->types(node.inputs), at);
  std::vector<Tensor> outputs = internal::apply(ir, std::move(node), at);
  outputs.resize(outputs.size() - op_->saved);
  return outputs;
}

std::optional<Tensor> internal::PrimitiveAccess::builtin_check_elim(
    const Primitive& primitive, const std::vector<Tensor>& inputs) {
  const Op& op = *primitive.op_;
  if (!op.eliminate_fn) return std::nullopt;
  Types types;
  for (const Tensor& input : inputs) types.push_back({input.dtype(), input.shape()});
  const Origin origin{.name = primitive.instance_name(), .op = op.name};
  const auto alone = apply_alone(
      {.op = &op, .attrs = with_marked_settings(op, primitive.attrs_, *primitive.marks_)}, types,
      origin);
  const int slot = eliminated_input(*alone, alone->nodes.back());
  return slot < 0 ? std::nullopt : std::optional(inputs[slot]);
}

Primitive internal::PrimitiveAccess::of(Node& node) {
  Primitive primitive(node.op->name, node.attrs);
  if (!node.marks) node.marks = primitive.marks_;
  primitive.marks_ = node.marks;
  return primitive;
}

Primitive internal::PrimitiveAccess::with_attrs(const Primitive& primitive, const Attrs& attrs) {
  Primitive result = primitive;
  for (const auto& [name, value] : attrs) {
    const auto marked = primitive.marks_->attrs.find(name);
    if (marked != primitive.marks_->attrs.end() && marked->second != value) {
      throw ValueError(fmt::format(
          "{}: add_prim_attr or del_prim_attr has fixed {} for all its calls. Leave it out of the "
          "call, or use another primitive.",
          primitive_title(primitive), name));
    }
    result.attrs_[name] = value;
  }
  return result;
}

}  // namespace shardwright
