#include "core/primitive.h"

#include <fmt/format.h>

#include <limits>

#include "core/body.h"
#include "core/marks.h"
#include "core/op.h"

namespace shardwright {
namespace {

using internal::TensorAccess;

// The graph of the tensors among `inputs`, and the type that holds all their values.
std::pair<std::shared_ptr<internal::Ir>, DType> survey(const std::vector<Operand>& inputs,
                                                       const std::string& op) {
  std::shared_ptr<internal::Ir> ir;
  DType dtype = DType::kBool;
  for (const Operand& input : inputs) {
    const auto* tensor = std::get_if<Tensor>(&input.value);
    if (tensor == nullptr) continue;
    if (ir && ir != TensorAccess::ir(*tensor)) {
      throw ValueError(op + ": its inputs belong to different graphs");
    }
    ir = TensorAccess::ir(*tensor);
    dtype = internal::promote(dtype, tensor->dtype());
  }
  if (!ir) throw TypeError(op + ": at least one input must be a tensor");
  return {ir, dtype};
}

// A number as a constant of type `beside`, or of a wider type if that cannot hold it.
int add_number(const std::shared_ptr<internal::Ir>& ir, const Operand& number, DType beside) {
  Attrs attrs = {{"shape", Shape()}};
  if (const auto* integer = std::get_if<int64_t>(&number.value)) {
    const bool small = *integer == static_cast<int32_t>(*integer);
    attrs["dtype"] = internal::promote(beside, small ? DType::kInt32 : DType::kInt64);
    attrs["value"] = *integer;
  } else {
    attrs["dtype"] = internal::as_float(beside);
    attrs["value"] = std::get<double>(number.value);
  }
  return TensorAccess::value(internal::apply(
      ir, {.op = &internal::builtin_op("Full"), .attrs = std::move(attrs)}, number.location)[0]);
}

}  // namespace

Primitive::Primitive(std::string_view op, Attrs attrs)
    : op_(&internal::builtin_op(op)),
      attrs_(std::move(attrs)),
      marks_(std::make_shared<internal::Marks>()) {}

const std::string& Primitive::name() const { return op_->name; }
const std::string& Primitive::instance_name() const { return marks_->instance_name; }

Primitive Primitive::shard(Strategy in_strategy, Strategy out_strategy) const {
  if (in_strategy.empty() && !out_strategy.empty()) {
    throw ValueError(name() + ": an out_strategy needs an in_strategy too");
  }
  marks_->in_strategy = std::move(in_strategy);
  marks_->out_strategy = std::move(out_strategy);
  return *this;
}

Primitive Primitive::set_stage(int stage) const {
  if (stage < 0) {
    throw ValueError(fmt::format("{}: stages count from 0, so {} is not one", name(), stage));
  }
  marks_->stage = stage;
  return *this;
}

Primitive Primitive::recompute(bool mode) const {
  marks_->recompute = mode;
  return *this;
}

Primitive Primitive::set_prim_instance_name(std::string name) const {
  marks_->instance_name = std::move(name);
  return *this;
}

std::vector<Tensor> Primitive::apply(const std::vector<Operand>& inputs) const {
  const auto [ir, dtype] = survey(inputs, name());
  if (op_->is(internal::kSource)) throw TypeError(name() + ": it cannot be applied to tensors");
  internal::Node node{.op = op_, .attrs = attrs_};
  if (!ir->origin) node.marks = marks_;
  for (const Operand& input : inputs) {
    const auto* tensor = std::get_if<Tensor>(&input.value);
    node.inputs.push_back(tensor != nullptr ? TensorAccess::value(*tensor)
                                            : add_number(ir, input, dtype));
  }
  std::vector<Tensor> outputs = internal::apply(ir, std::move(node), inputs[0].location);
  outputs.resize(outputs.size() - op_->saved);
  return outputs;
}

Primitive internal::PrimitiveAccess::of(Node& node) {
  Primitive primitive(node.op->name, node.attrs);
  if (!node.marks) node.marks = primitive.marks_;
  primitive.marks_ = node.marks;
  return primitive;
}

}  // namespace shardwright
