#include "parallel/chunking/row_wise.h"

#include <algorithm>

#include "core/base/promotion.h"
#include "core/op/op.h"
#include "kernels/fuse/views.h"

namespace shardwright::internal {
namespace {

class BodyRows {
 public:
  BodyRows(const SpmdGraph& spmd, const Node& node) : spmd_(spmd), node_(node), body_(*node.body) {}

  std::optional<RowUse> find(int value, const RowDims& dims) {
    const TermList* known = subscripts_of(value);
    if (known == nullptr) return std::nullopt;
    for (const int dim : dims) {
      const int index = fuse::plain_index(body_, (*known)[dim]);
      if (index < 0) return std::nullopt;
      use_.indices.push_back(index);
      bits_ |= uint64_t{1} << index;
    }
    if (computes_with_rows() || !find_inputs() || !find_outputs()) return std::nullopt;
    return std::move(use_);
  }

 private:
  const TermList* subscripts_of(int value) const {
    for (size_t k = 0; k < node_.outputs.size(); ++k) {
      if (node_.outputs[k] == value) return &body_.stores[k].at;
    }
    for (const Term& term : body_.terms) {
      if (term.code == Code::kLoad && node_.inputs[term.integer] == value) return &term.args;
    }
    return nullptr;
  }

  bool is_row(int term, Code code) const {
    return body_.terms[term].code == code && (bits_ >> body_.terms[term].integer & 1) != 0;
  }

  // Whether a row's number is used as anything but a subscript, as a shift or dropout uses it.
  bool computes_with_rows() const {
    const auto is_number = [&](int term) {
      return is_row(term, Code::kIndex) || is_row(term, Code::kPosition);
    };
    for (const Term& term : body_.terms) {
      for (const int arg : term.args) {
        if (term.code == Code::kLoad ? is_row(arg, Code::kPosition) : is_number(arg)) return true;
      }
    }
    return std::ranges::any_of(body_.stores,
                               [&](const Store& store) { return is_number(store.value); });
  }

  // An access must have each of the row indices once, over a whole dimension, or none of them.
  std::optional<RowDims> dims_of(const TermList& at, int value) const {
    const Shape shape = global_shape(spmd_.values[value].layout);
    RowDims dims;
    for (const int index : use_.indices) {
      const auto is_index = [&](int term) { return fuse::plain_index(body_, term) == index; };
      const auto dim = static_cast<int>(std::ranges::find_if(at, is_index) - at.begin());
      if (dim == std::ssize(at)) continue;
      if (std::ranges::count_if(at, is_index) > 1 || shape[dim] != body_.extents[index])
        return std::nullopt;
      dims.push_back(dim);
    }
    if (!dims.empty() && dims.size() != use_.indices.size()) return std::nullopt;
    return dims;
  }

  bool find_inputs() {
    std::vector<std::optional<RowDims>> found(node_.inputs.size());
    for (const Term& term : body_.terms) {
      if (term.code != Code::kLoad) continue;
      const std::optional<RowDims> dims = dims_of(term.args, node_.inputs[term.integer]);
      if (!dims || found[term.integer].value_or(*dims) != *dims) return false;
      found[term.integer] = dims;
    }
    for (const std::optional<RowDims>& dims : found)
      use_.inputs.push_back(dims.value_or(RowDims()));
    return true;
  }

  bool find_outputs() {
    const Term* fold = nullptr;
    for (const Term& term : body_.terms) {
      if (term.code != Code::kReduce || (term.integer & bits_) == 0) continue;
      if (fold != nullptr || !is_last_act(term)) return false;
      fold = &term;
      use_.combiner = term.combiner;
    }
    for (size_t k = 0; k < node_.outputs.size(); ++k) {
      const std::optional<RowDims> dims = dims_of(body_.stores[k].at, node_.outputs[k]);
      if (!dims || dims->empty() != (fold != nullptr)) return false;
      use_.outputs.push_back(*dims);
    }
    return true;
  }

  // Only a rounding to 16 bits may follow it, which can wait until all chunks are combined.
  bool is_last_act(const Term& fold) const {
    const Term* result = &body_.terms[body_.stores[0].value];
    if (result->code == Code::kCast && is_half(result->type) && fold.type == DType::kFloat32)
      result = &body_.terms[result->args[0]];
    return result == &fold && body_.stores.size() == 1 && (fold.integer & bits_) == bits_ &&
           fold.combiner != Combiner::kCustom;
  }

  const SpmdGraph& spmd_;
  const Node& node_;
  const Compute& body_;
  RowUse use_;
  uint64_t bits_ = 0;
};

// The other side's rows are the first of its dimensions that hold as many.
std::optional<RowUse> reshape_row_use(const SpmdGraph& spmd, const Node& node, int value,
                                      const RowDims& dims) {
  const bool is_input = value == node.inputs[0];
  const Shape shape = global_shape(spmd.values[value].layout);
  const Shape other = global_shape(spmd.values[is_input ? node.outputs[0] : node.inputs[0]].layout);
  if (!rows_are_outermost(shape, dims)) return std::nullopt;
  int64_t rows = 1;
  for (const int dim : dims) rows *= shape[dim];
  size_t count = 0;
  int64_t held = 1;
  while (held < rows && count < other.size()) held *= other[count++];
  if (held != rows) return std::nullopt;
  const RowDims found = leading_dims(other, count);
  return RowUse{.inputs = {is_input ? dims : found}, .outputs = {is_input ? found : dims}};
}

// A collective that leaves each row on the ranks that had it.
std::optional<RowUse> transfer_row_use(const Transfer& transfer, const RowDims& dims) {
  const auto stays = [&](int dim) { return transfer.from.dims[dim] == transfer.to.dims[dim]; };
  if (transfer.from_stage != transfer.to_stage || !std::ranges::all_of(dims, stays) ||
      !rows_are_outermost(global_shape(transfer.from), dims))
    return std::nullopt;
  return RowUse{.inputs = {dims}, .outputs = {dims}};
}

}  // namespace

std::optional<RowUse> row_use(const SpmdGraph& spmd, int n, int value, const RowDims& dims) {
  const SpmdNode& made = spmd.nodes[n];
  const Node& node = made.node;
  if (made.transfer >= 0) return transfer_row_use(spmd.transfers[made.transfer], dims);
  if (!node.op->overwritten.empty()) return std::nullopt;
  if (node.body) return BodyRows(spmd, node).find(value, dims);
  if (node.op->is(Movement::kReshape)) return reshape_row_use(spmd, node, value, dims);
  return std::nullopt;
}

RowDims leading_dims(const Shape& shape, size_t count) {
  RowDims dims;
  for (size_t dim = 0; dim < count; ++dim) {
    if (shape[dim] != 1) dims.push_back(static_cast<int>(dim));
  }
  return dims;
}

bool rows_are_outermost(const Shape& shape, const RowDims& dims) {
  return dims.empty() || dims == leading_dims(shape, dims.back() + 1);
}

int64_t elements_in_row(const Shape& shape, const RowDims& dims) {
  Shape row = shape;
  for (const int dim : dims) row[dim] = 1;
  return element_count(row);
}

bool runs_in_a_library(const SpmdNode& node) {
  return node.transfer < 0 && !node.free && (!node.node.body || node.node.op->is(kBilinear));
}

}  // namespace shardwright::internal
