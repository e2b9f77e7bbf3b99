#include "core/passes/batch/vmap.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>

#include "core/op/attributes.h"
#include "core/ops/attention_spec.h"
#include "core/ops/elementwise.h"
#include "core/ops/structure.h"

namespace shardwright::internal {
namespace {

Shape prefixed(int64_t count, Shape shape) {
  shape.insert(shape.begin(), count);
  return shape;
}

// Attention is a random op only when it has dropout. The fused op then takes a seed, of which one
// call has only one.
bool draws(const Op& op, const Attrs& attrs) {
  return attrs.contains("dropout_p") ? attr<double>(attrs, "dropout_p") != 0 : op.is(kRandom);
}

class Batcher {
 public:
  Batcher(const Op& op, Attrs attrs, const std::vector<Mapped>& inputs, const Types& results,
          int64_t count)
      : op_(op), attrs_(std::move(attrs)), inputs_(inputs), results_(results), count_(count) {}

  // The results have the right elements in row-major order, but not always the right shapes.
  std::optional<Tensors> run() {
    if (draws(op_, attrs_) || !op_.assigned.empty()) return std::nullopt;
    if (op_.is(kFusedAttention)) return attention();
    switch (op_.batching) {
      case Batching::kElementwise:
        return applied(aligned(inputs_, results_[0].shape.size()));
      case Batching::kReshape:
        return Tensors{inputs_[0].tensor};
      case Batching::kBroadcast:
        return broadcast();
      case Batching::kTranspose:
        return transpose();
      case Batching::kMatmul:
        return matmul();
      case Batching::kEquation:
        return contract();
      case Batching::kGather:
        return gather();
      case Batching::kLoss:
        return loss();
      case Batching::kAlongAxis:
        return along_axis();
      case Batching::kAlongAxes:
        return along_axes();
      case Batching::kBatchInFirst:
        if (has_shared_weights()) return with_a_larger_batch();
        break;
      case Batching::kLastDims:
        if (has_shared_weights()) return applied(as_given());
        break;
      case Batching::kByParts:
        break;
    }
    // The parts of an op that has its own gradient might give another one.
    return op_.decomposes() && !op_.gradient_fn ? by_parts() : std::nullopt;
  }

 private:
  bool has_shared_weights() const {
    return std::none_of(inputs_.begin() + 1, inputs_.end(),
                        [](const Mapped& input) { return input.is_stacked; });
  }

  const std::shared_ptr<Ir>& ir() const { return TensorAccess::ir(inputs_[0].tensor); }

  Tensors applied(const Tensors& inputs) const {
    return apply(ir(), {.op = &op_, .attrs = attrs_, .inputs = values_of(inputs)});
  }

  Tensors as_given() const {
    Tensors tensors;
    for (const Mapped& input : inputs_) tensors.push_back(input.tensor);
    return tensors;
  }

  Tensors all_stacked() const {
    Tensors tensors;
    for (const Mapped& input : inputs_) tensors.push_back(input.stacked(count_));
    return tensors;
  }

  // Broadcasting matches dimensions from the last, so the new one must come before `rank` others.
  static Tensors aligned(const std::vector<Mapped>& inputs, size_t rank) {
    Tensors tensors;
    for (const Mapped& input : inputs) {
      Shape shape = input.tensor.shape();
      if (input.is_stacked) shape.insert(shape.begin() + 1, rank + 1 - shape.size(), 1);
      tensors.push_back(shape == input.tensor.shape() ? input.tensor : input.tensor.reshape(shape));
    }
    return tensors;
  }

  Tensors broadcast() const {
    const Shape& shape = results_[0].shape;
    return {ops::broadcast_to(aligned(inputs_, shape.size())[0], prefixed(count_, shape))};
  }

  Tensors transpose() const {
    const auto rank = std::ssize(inputs_[0].shape());
    Axes order = attr<Axes>(attrs_, "order");
    if (order.empty()) {
      order.resize(rank);
      std::iota(order.rbegin(), order.rend(), 0);
    }
    for (int64_t& axis : order) axis = (axis + rank) % rank + 1;
    return {inputs_[0].tensor.transpose(prefixed(0, order))};
  }

  // A vector first becomes a matrix of one row on the left, or of one column on the right.
  Tensors matmul() {
    std::vector<Mapped> matrices = inputs_;
    for (const int slot : {0, 1}) {
      if (inputs_[slot].shape().size() > 1) continue;
      matrices[slot].tensor = ops::expand_dims(inputs_[slot].tensor, slot == 0 ? -2 : -1);
      attrs_[slot == 0 ? "transpose_a" : "transpose_b"] = false;
    }
    return applied(
        aligned(matrices, std::max(matrices[0].shape().size(), matrices[1].shape().size())));
  }

  Tensors contract() {
    std::string equation = attr<std::string>(attrs_, "equation");
    constexpr std::string_view kLetters = "ZYXWVUTSRQPONMLKJIHGFEDCBAzyxwvutsrqponmlkjihgfedcba";
    const char letter = kLetters.at(kLetters.find_first_not_of(equation));
    equation.insert(equation.find("->") + 2, 1, letter);
    if (inputs_[1].is_stacked) equation.insert(equation.find(',') + 1, 1, letter);
    if (inputs_[0].is_stacked) equation.insert(0, 1, letter);
    attrs_["equation"] = equation;
    return applied(as_given());
  }

  std::optional<Tensors> gather() {
    const Mapped& table = inputs_[0];
    const Mapped& ids = inputs_[1];
    const int64_t axis = axis_of(attrs_, table.shape().size());
    if (!table.is_stacked) {
      const Tensor rows = applied(as_given())[0];
      Axes order(rows.ndim());
      std::iota(order.begin(), order.end(), 0);
      std::rotate(order.begin(), order.begin() + axis, order.begin() + axis + 1);
      return Tensors{rows.transpose(order)};
    }
    attrs_["axis"] = axis + 1;
    if (!ids.is_stacked) return applied(as_given());
    if (attrs_.contains("padding_idx")) return std::nullopt;
    // Each application has a table of its own, so every element is picked by an id of its own.
    Shape picked = table.tensor.shape();
    Shape column = prefixed(count_, Shape(table.shape().size(), 1));
    picked[axis + 1] = column[axis + 1] = element_count(ids.shape());
    const Tensor index = ops::broadcast_to(ids.tensor.reshape(column), picked);
    return Tensors{apply("GatherD", {table.tensor, index}, {{"axis", axis + 1}})};
  }

  // Each application takes its own sum or mean.
  std::optional<Tensors> loss() {
    const std::string reduction = attr<std::string>(attrs_, "reduction");
    attrs_["reduction"] = std::string("none");
    const Tensors operands = all_stacked();
    const Tensor losses = applied(operands)[0].reshape({count_, -1});
    if (reduction == "none") return Tensors{losses};
    if (reduction == "sum") return Tensors{losses.sum({1})};
    if (reduction != "mean") return std::nullopt;
    if (!attrs_.contains("ignore_index") || is_float(operands[1].dtype()))
      return Tensors{losses.mean({1})};
    const Tensor counted =
        ops::not_equal(operands[1].reshape({count_, -1}), attr<int64_t>(attrs_, "ignore_index"));
    return Tensors{losses.sum({1}) / ops::maximum(counted.sum({1}), 1)};
  }

  std::optional<Tensors> along_axis() {
    const size_t rank = inputs_[0].shape().size();
    if (rank == 0) return std::nullopt;
    attrs_["axis"] = axis_of(attrs_, rank) + 1;
    return applied(all_stacked());
  }

  // No axes means all, so a scalar is reduced as a vector of one element.
  Tensors along_axes() {
    const size_t rank = inputs_[0].shape().size();
    const std::vector<bool> chosen = chosen_dims(attr<Axes>(attrs_, "axes"), rank);
    Axes axes;
    for (int64_t d = 0; d < std::ssize(chosen); ++d) {
      if (chosen[d]) axes.push_back(d + 1);
    }
    attrs_["axes"] = rank == 0 ? Axes{1} : axes;
    return applied(aligned(inputs_, std::max<size_t>(rank, 1)));
  }

  // The first input begins with a batch already, into which the new dimension is merged.
  Tensors with_a_larger_batch() const {
    Tensors tensors = as_given();
    Shape shape = inputs_[0].shape();
    shape[0] *= count_;
    tensors[0] = inputs_[0].stacked(count_).reshape(shape);
    return applied(tensors);
  }

  // The new dimension joins the batch, which sinks lack, and which a shared mask need not repeat.
  std::optional<Tensors> attention() const {
    const int sinks = AttentionSpec::from(attrs_).slot(AttentionInput::kSinks, kAttentionOperands);
    const int64_t batch = inputs_[0].shape()[0];
    Tensors tensors = as_given();
    for (int slot = 0; slot < std::ssize(inputs_); ++slot) {
      const Mapped& input = inputs_[slot];
      Shape shape = input.shape();
      if (slot == sinks && input.is_stacked) return std::nullopt;
      const bool is_shared_mask =
          slot >= kAttentionOperands && !input.is_stacked && shape.size() == 4 && shape[0] == 1;
      if (slot == sinks || is_shared_mask) continue;
      tensors[slot] = input.stacked(count_);
      if (std::exchange(shape[0], batch) != batch)
        tensors[slot] = ops::broadcast_to(tensors[slot], prefixed(count_, shape));
      shape[0] *= count_;
      tensors[slot] = tensors[slot].reshape(shape);
    }
    return applied(tensors);
  }

  std::optional<Tensors> by_parts() const {
    Types types;
    for (const Mapped& input : inputs_) types.push_back({input.tensor.dtype(), input.shape()});
    const Decomposed decomposed = decompose_alone(op_, types, attrs_);
    std::vector<Mapped> made = inputs_;  // For each value of the parts.
    for (size_t n = inputs_.size(); n < decomposed.ir->nodes.size(); ++n) {
      const Node& part = decomposed.ir->nodes[n];
      if (draws(*part.op, part.attrs) || is_input(part)) return std::nullopt;
      std::vector<Mapped> operands;
      std::vector<int> values;
      for (const int input : part.inputs) {
        operands.push_back(made[input]);
        values.push_back(TensorAccess::value(made[input].tensor));
      }
      const bool is_stacked = std::ranges::any_of(operands, &Mapped::is_stacked);
      std::optional<Tensors> outputs =
          is_stacked
              ? vmap(*part.op, part.attrs, operands, decomposed.ir->types(part.outputs), count_)
              : apply(ir(), {.op = part.op, .attrs = part.attrs, .inputs = values});
      if (!outputs) return std::nullopt;
      outputs->resize(part.outputs.size());
      for (const Tensor& output : *outputs) made.push_back({output, is_stacked});
    }
    Tensors outputs;
    for (size_t k = 0; k + op_.saved < decomposed.outputs.size(); ++k)
      outputs.push_back(made[decomposed.outputs[k]].stacked(count_));
    return outputs;
  }

  const Op& op_;
  Attrs attrs_;
  const std::vector<Mapped>& inputs_;
  const Types& results_;
  int64_t count_;
};

}  // namespace

Shape Mapped::shape() const {
  const Shape whole = tensor.shape();
  return {whole.begin() + (is_stacked ? 1 : 0), whole.end()};
}

Tensor Mapped::stacked(int64_t count) const {
  return is_stacked ? tensor : ops::broadcast_to(tensor, prefixed(count, tensor.shape()));
}

std::optional<Tensors> vmap(const Op& op, const Attrs& attrs, const std::vector<Mapped>& inputs,
                            const Types& results, int64_t count) {
  std::optional<Tensors> outputs = Batcher(op, attrs, inputs, results, count).run();
  if (!outputs) return std::nullopt;
  // Outputs that are only saved for the backward pass are left out.
  outputs->resize(results.size() - op.saved);
  for (size_t k = 0; k < outputs->size(); ++k) {
    const Shape shape = prefixed(count, results[k].shape);
    Tensor& output = (*outputs)[k];
    if (output.shape() != shape) output = output.reshape(shape);
  }
  return outputs;
}

}  // namespace shardwright::internal
