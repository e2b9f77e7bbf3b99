// Steps that only move elements, and how to do without them.
#include <algorithm>
#include <unordered_map>

#include "core/base/promotion.h"
#include "kernels/fuse/steps.h"
#include "kernels/fuse/views.h"
#include "kernels/library_call.h"

namespace shardwright::internal::fuse {
namespace {

// Of a body that picks one input for each value of an index: that index, and those inputs.
struct StackMatch {
  int index = 0;
  std::vector<View> parts;
};

// Matches `select(i < n - 1, select(i < n - 2, ..., part[n - 2]), part[n - 1])`.
std::optional<StackMatch> match_stack(const Call& call) {
  const Compute& body = call.body;
  if (body.stores.size() != 1) return std::nullopt;
  StackMatch stack{-1, {}};
  const auto add_part = [&](int number) {
    const Term& load = uncast(body, number);
    if (load.code != Code::kLoad || load.type != call.outputs[0].dtype) return false;
    const std::optional<View> view = Accesses(call).load(load);
    if (view) stack.parts.insert(stack.parts.begin(), *view);
    return view.has_value();
  };
  int rest = body.stores[0].value;
  for (const Term* select = &uncast(body, rest); select->code == Code::kSelect;) {
    const Term& less = body.terms[select->args[0]];
    if (less.code != Code::kLess || !add_part(select->args[2])) return std::nullopt;
    const int index = plain_index(body, less.args[0]);
    const Term& bound = body.terms[less.args[1]];
    if (index < 0 || (stack.index >= 0 && index != stack.index) || bound.code != Code::kConstant ||
        bound.integer != body.extents[index] - std::ssize(stack.parts)) {
      return std::nullopt;
    }
    stack.index = index;
    rest = select->args[1];
    select = &uncast(body, rest);
  }
  if (stack.index < 0 || !add_part(rest) || stack.parts.size() != body.extents[stack.index]) {
    return std::nullopt;
  }
  return stack;
}

// Casts in the body do nothing but widen the output's type and narrow it back.
bool keeps_values(const Call& call) {
  const DType dtype = call.outputs[0].dtype;
  return std::all_of(call.body.terms.begin(), call.body.terms.end(), [&](const Term& term) {
    return term.code != Code::kCast || term.type == dtype || term.type == widen(dtype);
  });
}

// The views through which `producer`'s outputs are the parts of `stacking`'s result, if they are.
std::optional<std::vector<View>> stacked_outputs(const Call& producer, const Call& stacking) {
  std::optional<StackMatch> stack = match_stack(stacking);
  if (!stack || stack->parts.size() != producer.outputs.size() || !keeps_values(stacking)) {
    return std::nullopt;
  }
  std::optional<View> place = Accesses(stacking).store(0);
  if (!place) return std::nullopt;
  place->shape[stack->index] = 1;
  std::vector<View> outputs;
  for (const View& output : producer.outputs) {
    View& part = stack->parts[outputs.size()];
    part.shape[stack->index] = 1;
    if (part.strides[stack->index] != 0 || coalesced(part) != coalesced(output)) break;
    const std::optional<View> view = reshaped(*place, output.shape);
    if (!view || view->strides.back() != 1) break;
    outputs.push_back(*view);
    place->offset += place->strides[stack->index];
  }
  if (outputs.size() != producer.outputs.size()) return std::nullopt;
  return outputs;
}

}  // namespace

Call conversion(const View& from, const View& to) {
  Call call{.inputs = {from}, .outputs = {to}};
  std::vector<Term>& terms = call.body.terms;
  TermList indices;
  for (int dim = 0; dim < to.shape.size(); ++dim) {
    terms.push_back({.code = Code::kIndex, .integer = dim});
    indices.push_back(dim);
  }
  const auto last = [&] { return static_cast<int>(terms.size()) - 1; };
  terms.push_back({Code::kLoad, from.dtype, indices});
  if (from.dtype != to.dtype) terms.push_back({Code::kCast, to.dtype, {last()}});
  call.body.extents = to.shape;
  call.body.stores = {{indices, last()}};
  return call;
}

bool is_plain_copy(const Call& call) {
  const Compute& body = call.body;
  if (body.stores.size() != 1) return false;
  const Term& value = body.terms[body.stores[0].value];
  if (value.code != Code::kLoad || value.args != body.stores[0].at) return false;
  return value.args.empty() ||
         (call.inputs[0].strides.back() == 1 && call.outputs[0].strides.back() == 1);
}

void skip_copies(Steps& steps) {
  std::unordered_map<int, int> sources;
  for (Step& step : steps.list) {
    Call& call = step.call;
    for (View& view : call.inputs) {
      const auto found = sources.find(view.buffer);
      if (found != sources.end()) view.buffer = found->second;
    }
    if (is_plain_copy(call) && !steps.live_out[call.outputs[0].buffer] &&
        call.inputs[0].offset == 0 && is_contiguous(call.inputs[0]) &&
        is_contiguous(call.outputs[0])) {
      sources[call.outputs[0].buffer] = call.inputs[0].buffer;
    }
  }
}

void stack_in_place(Steps& steps, const Target& target) {
  const std::vector<int> writer = writers(steps);
  const std::vector<int> reads = read_counts(steps);
  for (Step& step : steps.list) {
    if (step.call.inputs.empty() || writer[step.call.inputs[0].buffer] < 0) continue;
    Call& producer = steps.list[writer[step.call.inputs[0].buffer]].call;
    const auto is_private = [&](const View& view) {
      return reads[view.buffer] == 1 && !steps.live_out[view.buffer];
    };
    const LibraryCallEntry* entry = entry_of(producer);
    if (entry == nullptr || !entry->writes_strided_outputs ||
        !std::all_of(producer.outputs.begin(), producer.outputs.end(), is_private)) {
      continue;
    }
    if (std::optional<std::vector<View>> outputs = stacked_outputs(producer, step.call)) {
      Call stacked = producer;
      stacked.outputs = std::move(*outputs);
      if (!entry->has_operands(stacked, target)) continue;
      producer = std::move(stacked);
      step = {};
    }
  }
}

}  // namespace shardwright::internal::fuse
