// Calls a user's functions, and keeps what they give as data.
#include "core/op/user_op.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/promotion.h"
#include "core/expr/te/bounds.h"
#include "core/expr/te/formula.h"
#include "core/io/types_proto.h"
#include "core/op/registry.h"
#include "core/ops/custom.h"

namespace shardwright {
namespace internal {
namespace {

using shardwright::te::Axes;

te::Tensor as_type(const te::Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  return shardwright::te::compute(
      x.shape(),
      [&](const Axes& at) {
        return te::load(x, {at.begin(), at.end()}).astype(dtype);
      },
      x.name());
}

Types types_of(const te::Tensors& tensors) {
  Types types;
  for (const te::Tensor& tensor : tensors) types.push_back({tensor.dtype(), tensor.shape()});
  return types;
}

std::string describe(const Types& types) {
  std::vector<std::string> texts;
  for (const TensorType& type : types) texts.push_back(internal::describe(type));
  return fmt::format("({})", fmt::join(texts, ", "));
}

proto::Definition definition_over(const Types& inputs) {
  proto::Definition stored;
  for (const TensorType& type : inputs) {
    proto::Definition::Input& input = *stored.add_inputs();
    input.set_dtype(kStoredDTypes.store(type.dtype));
    store_numbers(type.shape, input.mutable_shape());
  }
  return stored;
}

class Tracing {
 public:
  Tracing(const Types& inputs, const Attrs& settings) : inputs_(inputs), settings_(settings) {
    for (const TensorType& input : inputs) {
      if (is_float(input.dtype)) floats_ = promote(floats_, input.dtype);
    }
  }

  // Like a built-in op, it computes on 16-bit floats in float32, and rounds once.
  proto::Formula body(const OpBody& function) {
    const te::Tensors given = te::placeholders(inputs_);
    te::Tensors results = call(function, given);
    for (te::Tensor& result : results) {
      if (result.dtype() == DType::kFloat32 && is_half(floats_)) result = as_type(result, floats_);
    }
    if (outputs_.empty()) outputs_ = types_of(results);
    if (types_of(results) != outputs_) {
      throw TypeError(fmt::format("an expansion gives {}, but the node's body gives {}",
                                  describe(types_of(results)), describe(outputs_)));
    }
    return te::store_formula(given, results);
  }

  proto::Formula gradient(const OpBody& function) const {
    Types types = inputs_;
    for (int copy = 0; copy < 2; ++copy)
      types.insert(types.end(), outputs_.begin(), outputs_.end());
    const te::Tensors given = te::placeholders(types);
    const te::Tensors grads = call(function, given);
    if (!std::ranges::equal(grads, inputs_, {}, &te::Tensor::shape, &TensorType::shape)) {
      throw ValueError(
          fmt::format("its grad gives {}, but must give one tensor in the shape of each input: {}",
                      describe(types_of(grads)), describe(inputs_)));
    }
    return te::store_formula(given, grads);
  }

 private:
  te::Tensors call(const OpBody& function, te::Tensors given) const {
    for (te::Tensor& tensor : given) tensor = as_type(tensor, widen(tensor.dtype()));
    te::Tensors results = function(given, settings_);
    if (results.empty()) throw ValueError("its body gives no tensor");
    te::check_bounds(results);
    return results;
  }

  const Types& inputs_;
  const Attrs& settings_;
  DType floats_ = DType::kBool;
  Types outputs_;
};

}  // namespace

void check_user_name(const std::string& name) {
  constexpr size_t kLongest = 200;
  if (name.empty() || name.size() > kLongest)
    throw ValueError(fmt::format("a name has from 1 to {} bytes, not {}", kLongest, name.size()));
}

std::string trace(const Library& library, const LibraryNode& node, const Types& inputs,
                  const Attrs& settings) {
  proto::Definition stored = definition_over(inputs);
  Site site{.settings = settings};
  for (const TensorType& type : inputs) site.inputs.push_back({type.dtype, type.shape});
  store_attrs(settings, stored.mutable_settings());
  stored.set_library(library.name);
  stored.set_default_expansion(library.default_expansion);
  Tracing tracing(inputs, settings);
  *stored.mutable_body() = tracing.body(node.body);
  if (node.grad) *stored.mutable_gradient() = tracing.gradient(node.grad);
  for (const Expansion& expansion : node.expansions) {
    const std::string missing = why_not_here(expansion);
    const auto why = [&](DeviceKind device) {
      site.device = device;
      return missing.empty() ? why_not(expansion, site) : missing;
    };
    proto::Definition::Expansion& to = *stored.add_expansions();
    to.set_name(expansion.name);
    to.set_why_not_on_cpu(why(DeviceKind::kCpu));
    to.set_why_not_on_cuda(why(DeviceKind::kCuda));
    if (expansion.body && (to.why_not_on_cpu().empty() || to.why_not_on_cuda().empty()))
      *to.mutable_body() = tracing.body(expansion.body);
  }
  return stored.SerializeAsString();
}

std::string define(const te::Tensors& inputs, const te::Tensors& outputs) {
  proto::Definition stored = definition_over(types_of(inputs));
  *stored.mutable_body() = te::store_formula(inputs, outputs);
  return stored.SerializeAsString();
}

Primitive custom_primitive(const std::string& name, Tracer tracer) {
  return PrimitiveAccess::traced(PrimitiveAccess::make("Custom", {{kNameAttr, name}}),
                                 std::move(tracer));
}

}  // namespace internal

UserOp::UserOp(std::string name, OpBody body, OpBody grad)
    : name_(std::move(name)), body_(std::move(body)), grad_(std::move(grad)) {
  internal::check_user_name(name_);
  if (!body_) throw ValueError(fmt::format("the op \"{}\" needs a body", name_));
}

Primitive UserOp::operator()(Attrs settings) const {
  return internal::custom_primitive(
      name_,
      [node = LibraryNode{name_, body_, grad_}, settings = std::move(settings)](
          const internal::Types& inputs) { return internal::trace({}, node, inputs, settings); });
}

}  // namespace shardwright
