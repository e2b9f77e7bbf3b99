#include "core/ops/custom.h"

#include <algorithm>

#include "core/expr/te/formula.h"
#include "core/expr/te/gradient.h"
#include "core/io/types_proto.h"
#include "core/op/rule.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

using Known = std::map<te::TensorKey, Tensor>;

Types types_of(const Tensors& tensors) {
  Types types;
  for (const Tensor& tensor : tensors) types.push_back({tensor.dtype(), tensor.shape()});
  return types;
}

// Placeholders that stand for a graph's tensors.
te::Tensors stand_ins(const Tensors& tensors, Known& known) {
  te::Tensors given = te::placeholders(types_of(tensors));
  for (size_t k = 0; k < given.size(); ++k) known[te::key_of(given[k])] = tensors[k];
  return given;
}

// Only the gradients that are needed get nodes.
Tensors add_needed(const Backward& b, const te::Tensors& grads, const Known& known) {
  if (grads.size() != b.inputs.size()) throw ValueError("its gradient is malformed");
  te::Tensors needed;
  for (size_t k = 0; k < grads.size(); ++k) {
    if (b.needed[k]) needed.push_back(grads[k]);
  }
  const Tensors made = te::add_stages(needed, known);
  Tensors results(grads.size());
  for (size_t k = 0, next = 0; k < grads.size(); ++k) {
    if (b.needed[k]) results[k] = made[next++];
  }
  return results;
}

Tensors stage_gradient(const Backward& b) {
  Known known;
  const te::Tensors inputs = stand_ins(b.inputs, known);
  const te::Tensors outputs = te::load_stage(b.attrs, inputs);
  for (size_t k = 0; k < outputs.size(); ++k) known[te::key_of(outputs[k])] = b.outputs[k];
  const te::Tensors heads = stand_ins(b.grads, known);
  return add_needed(b, te::gradients(outputs, heads, inputs), known);
}

class Custom {
 public:
  Custom(const Tensors& inputs, const Attrs& attrs)
      : attrs_(attrs), wide_(attr<DType>(attrs, "dtype") == DType::kFloat64), inputs_(inputs) {
    if (!stored_.ParseFromString(attr<std::string>(attrs, kDefinitionAttr)))
      throw ValueError("its definition is damaged");
    const auto fits = [](const Tensor& x, const proto::Definition::Input& input) {
      return x.shape() == load_numbers(input.shape());
    };
    if (!std::ranges::equal(inputs, stored_.inputs(), fits)) {
      throw ValueError("it was defined for other inputs. Make a new primitive from its op.");
    }
    for (int k = 0; k < stored_.inputs_size(); ++k) {
      const DType dtype = kStoredDTypes.load(stored_.inputs(k).dtype());
      inputs_[k] = converted(inputs[k], wide_ && is_float(dtype) ? DType::kFloat64 : dtype);
    }
    given_ = stand_ins(inputs_, known_);
  }

  Tensors decompose() const {
    const auto chosen = attrs_.find(kExpansionAttr);
    for (const proto::Definition::Expansion& expansion : stored_.expansions()) {
      if (chosen == attrs_.end() || chosen->second != Attr(expansion.name())) continue;
      return expansion.has_body() ? te::add_stages(load(expansion.body(), given_), known_)
                                  : native();
    }
    return te::add_stages(load(stored_.body(), given_), known_);
  }

  Tensors gradient(const Backward& b) {
    const te::Tensors outputs = load(stored_.body(), given_);
    const te::Tensors heads = stand_ins(b.grads, known_);
    if (!stored_.has_gradient())
      return add_needed(b, te::gradients(outputs, heads, given_), known_);
    te::Tensors all = given_;
    for (const te::Tensors& more : {stand_ins(b.outputs, known_), heads})
      all.insert(all.end(), more.begin(), more.end());
    return add_needed(b, load(stored_.gradient(), all), known_);
  }

 private:
  te::Tensors load(const proto::Formula& formula, const te::Tensors& given) const {
    te::Tensors results = te::load_formula(formula, given, wide_);
    if (results.empty()) throw ValueError("its definition is damaged");
    return results;
  }

  Tensors native() const {
    Attrs attrs = attrs_;
    attrs[kLibraryAttr] = stored_.library();
    for (auto& [name, value] : load_attrs(stored_.settings())) attrs["." + name] = std::move(value);
    return apply(TensorAccess::ir(inputs_[0]),
                 {.op = &builtin_op("Native"), .attrs = attrs, .inputs = values_of(inputs_)});
  }

  const Attrs& attrs_;
  bool wide_;
  Tensors inputs_;
  proto::Definition stored_;
  Known known_;
  te::Tensors given_;
};

Tensors decompose_custom(const Tensors& inputs, const Attrs& attrs) {
  return Custom(inputs, attrs).decompose();
}

Decomposed decompose_pure(const Types& inputs, Attrs attrs) {
  attrs.erase(kExpansionAttr);
  return decompose_alone(builtin_op("Custom"), inputs, attrs);
}

}  // namespace

void declare_custom(OpList& op) {
  // The precision pass makes "dtype" float64 where every float is to be.
  const auto declare = [&](const char* name) -> Op& {
    return op(name)
        .inputs({"inputs..."})
        .attr("dtype", DType::kFloat32)
        .traits(kWide)
        .composite(decompose_custom);
  };
  declare("Custom").traits(kUserDefined);
  declare("CustomWhole").gradient([](const Backward& b) {
    return Custom(b.inputs, b.attrs).gradient(b);
  });
  op("Stage").inputs({"inputs..."}).body(te::write_stage).gradient(stage_gradient);
  Op& native = op("Native").inputs({"inputs..."}).calls("native");
  native.types_fn = [](const Types& inputs, const Attrs& attrs) {
    const Decomposed decomposed = decompose_pure(inputs, attrs);
    return decomposed.ir->types(decomposed.outputs);
  };
  native.node_rule_fn = [](const Types& inputs, const Attrs& attrs) {
    return rule_of_whole(decompose_pure(inputs, attrs), inputs.size());
  };
}

}  // namespace shardwright::internal
