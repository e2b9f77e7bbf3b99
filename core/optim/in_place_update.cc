#include "core/optim/in_place_update.h"

#include <fmt/format.h>

#include <mutex>
#include <numeric>

#include "core/base/random.h"

namespace shardwright::internal {
namespace {

// Rounding to the nearest bfloat16 would lose any change of under 0.2 to 0.4%, such as AdamW's
// decay of its second moment by 0.999. Stochastic rounding keeps it on average. The random bits
// follow from the state's key, the step and the element's place, so they are the same in every
// layout.
Expr rounded_state(Body& body, Expr value, const Exprs& at, int64_t key, Expr step) {
  const Expr stream = body.add({.code = Code::kKey, .integer = key});
  const Expr element = body.place(at, body.shape(0));
  const Expr word = body.add({Code::kRandomWord, DType::kUInt32, {stream.id, step.id, element.id}});
  return body.add(
      {Code::kStochasticRound, DType::kFloat32, {cast(value, DType::kFloat32).id, word.id}});
}

// The first `written` of the operands are overwritten: the parameter, and then its state. One more
// input says whether to. If the state is bfloat16, the step follows, and the attribute
// "rounding_keys" has a random key for each state tensor.
void declare_in_place(Op& op, std::vector<std::string> operands, size_t written,
                      UpdateFormula formula) {
  std::vector<int> slots(written);
  std::iota(slots.begin(), slots.end(), 0);
  op.overwrites(slots).body([operands, formula = std::move(formula)](Body& body) {
    const Exprs at = body.indices(body.shape(0));
    const DType dtype = body.dtype(0);
    NamedElements elements;
    int slot = 0;
    for (const std::string& name : operands)
      elements[name] = cast(body.load_broadcast(slot++, at), dtype);
    const Expr is_finite = body.load(slot, {});
    const Exprs updated = formula(elements, body.attrs());
    for (int k = 0; k < std::ssize(updated); ++k) {
      Expr value = select(is_finite, updated[k], elements.at(operands[k]));
      if (body.dtype(k) != dtype) {
        const int64_t key = body.get<std::vector<int64_t>>("rounding_keys").at(k - 1);
        value = rounded_state(body, value, at, key, body.load(slot + 1, {}));
      }
      body.store(at, value, body.dtype(k));
    }
  });
  operands.insert(operands.end(), {"is_finite", "step?"});
  op.inputs(std::move(operands));
}

// The op that takes `count` tensors and then their new values. They are written by one node, so
// that none is overwritten while the new value of another has yet to read it.
const Op& write_op(size_t count) {
  static std::mutex mutex;
  static std::map<size_t, Op> ops;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = ops.try_emplace(count, "WriteUpdate");
  if (!is_new) return entry->second;
  std::vector<std::string> operands;
  for (const char* age : {"old", "new"}) {
    for (size_t k = 0; k < count; ++k) operands.push_back(fmt::format("{}{}", age, k));
  }
  declare_in_place(entry->second, operands, count, [=](const NamedElements& x, const Attrs&) {
    Exprs values;
    for (size_t k = count; k < operands.size(); ++k) values.push_back(x.at(operands[k]));
    return values;
  });
  return entry->second;
}

Tensors apply_in_place(const Op& op, Attrs attrs, Tensors inputs, const UpdateOperands& operands) {
  const std::shared_ptr<Ir>& ir = TensorAccess::ir(operands.parameter);
  inputs.push_back(operands.is_finite);
  std::vector<int64_t> keys;
  for (size_t k = 1; k < op.overwritten.size(); ++k) {
    if (inputs[k].dtype() == operands.parameter.dtype()) continue;
    const Attrs& state = ir->producer(TensorAccess::value(inputs[k])).attrs;
    keys.push_back(static_cast<int64_t>(random_key(ir->seed, attr<std::string>(state, "name"))));
  }
  if (!keys.empty()) {
    attrs["rounding_keys"] = std::move(keys);
    inputs.push_back(step_of(ir));
  }
  return internal::apply(ir, {.op = &op,
                              .attrs = std::move(attrs),
                              .inputs = values_of(inputs),
                              .like = TensorAccess::value(operands.parameter)});
}

}  // namespace

void declare_fused_update(Op& op, const std::vector<std::string>& state,
                          const std::vector<std::string>& scalars, UpdateFormula formula) {
  std::vector<std::string> operands = {"parameter"};
  operands.insert(operands.end(), state.begin(), state.end());
  operands.emplace_back("gradient");
  operands.insert(operands.end(), scalars.begin(), scalars.end());
  declare_in_place(op, std::move(operands), 1 + state.size(), std::move(formula));
}

UpdateResults apply_fused_update(std::string_view name, const UpdateOperands& operands) {
  const Op& op = builtin_op(name);
  const std::vector<std::string>& names = op.input_names;
  const size_t written = op.overwritten.size();
  Tensors inputs = {operands.parameter};
  for (size_t k = 1; k < written; ++k) inputs.push_back(operands.stored_state.at(names[k]));
  inputs.push_back(operands.gradient);
  for (size_t k = written + 1; k + 2 < names.size(); ++k)
    inputs.push_back(operands.scalars.at(names[k]));
  const Tensors outputs = apply_in_place(op, operands.settings, std::move(inputs), operands);
  UpdateResults results{outputs[0]};
  for (size_t k = 1; k < written; ++k) results.state[names[k]] = outputs[k];
  return results;
}

void write_in_place(const UpdateOperands& operands, const UpdateResults& results) {
  const Ir& ir = *TensorAccess::ir(operands.parameter);
  if (results.parameter &&
      !ir.producer(TensorAccess::value(results.parameter)).op->overwritten.empty())
    return;
  Tensors inputs;
  Tensors values;
  const auto add = [&](std::string_view what, const Tensor& stored, const Tensor& value) {
    if (!value || value.shape() != stored.shape()) {
      throw ValueError(fmt::format(
          "the update of \"{}\" must give a new {} of shape {}, but it gives {}", ir.origin->name,
          what, to_string(stored.shape()), value ? to_string(value.shape()) : "none"));
    }
    inputs.push_back(stored);
    // The value may be a view of a tensor that is about to be overwritten. Its multiple is not.
    values.push_back(value * 1);
  };
  add("parameter", operands.parameter, results.parameter);
  for (const auto& [name, stored] : operands.stored_state)
    add(name, stored, results.state.contains(name) ? results.state.at(name) : Tensor());
  inputs.insert(inputs.end(), values.begin(), values.end());
  apply_in_place(write_op(values.size()), {}, std::move(inputs), operands);
}

}  // namespace shardwright::internal
