#include "core/optim/in_place_update.h"

#include <fmt/format.h>

#include <mutex>
#include <numeric>

namespace shardwright::internal {
namespace {

// The first `written` of the operands are overwritten. One more input, the last, says whether to.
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
    for (size_t k = 0; k < updated.size(); ++k)
      body.store(at, select(is_finite, updated[k], elements.at(operands[k])), dtype);
  });
  operands.emplace_back("is_finite");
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
  inputs.push_back(operands.is_finite);
  return internal::apply(TensorAccess::ir(operands.parameter),
                         {.op = &op,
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
  for (size_t k = 1; k < written; ++k) inputs.push_back(operands.state.at(names[k]));
  inputs.push_back(operands.gradient);
  for (size_t k = written + 1; k + 1 < names.size(); ++k)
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
  for (const auto& [name, stored] : operands.state)
    add(name, stored, results.state.contains(name) ? results.state.at(name) : Tensor());
  inputs.insert(inputs.end(), values.begin(), values.end());
  apply_in_place(write_op(values.size()), {}, std::move(inputs), operands);
}

}  // namespace shardwright::internal
