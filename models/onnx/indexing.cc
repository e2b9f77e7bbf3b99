// Operators that read or write by indices. Negative ones count from the end.
#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

Tensor wrapped(const Tensor& indices, const Tensor& x, int64_t axis) {
  return ops::WrapIndices(x.shape()[axis])(indices);
}

// A constant index is a view.
Tensor gathered(Use& n) {
  const int64_t axis = n.axis(n[0].ndim());
  if (n.padding_row) {
    return apply("Gather", {n[0], wrapped(n[1], n[0], axis)},
                 {{"axis", axis}, {"padding_idx", *n.padding_row}});
  }
  const Node& index = TensorAccess::ir(n[1])->producer(TensorAccess::value(n[1]));
  if (index.op->name == "Full" && n[1].ndim() == 0) return slice_at(n[0], axis, n.integer(1));
  return ops::take(n[0], n[1], axis);
}

// x with the dimensions that the indices address as one, and each index as a row of that.
std::pair<Tensor, Tensor> as_rows(const Tensor& x, const Tensor& indices, int64_t batch_dims) {
  const Shape shape = x.shape();
  require(batch_dims >= 0 && indices.ndim() > batch_dims &&
              batch_dims + indices.shape().back() <= x.ndim(),
          "its indices address more dimensions than its data has");
  const int64_t end = batch_dims + indices.shape().back();
  Shape outer = indices.shape();
  outer.pop_back();
  Tensor row = filled(Graph::of(x), outer, 0, DType::kInt64);
  for (int64_t d = 0; d < end; ++d) {
    const Tensor part = d < batch_dims ? along_axis(iota(x, shape[d]), d, row)
                                       : wrapped(slice_at(indices, -1, d - batch_dims), x, d);
    row = ops::where((part < 0) | (row < 0), -1, row * shape[d] + part);
  }
  Shape table(shape.begin() + end, shape.end());
  table.insert(table.begin(), element_count({shape.begin(), shape.begin() + end}));
  return {x.reshape(table), row};
}

std::string reduction_of(Use& n) { return n.choice("reduction", {"none", "add", "max", "min"}); }

Tensor scattered(Use& n) {
  const int64_t axis = n.axis(n[0].ndim());
  return ops::Scatter(axis, reduction_of(n))(n[0], wrapped(n[1], n[0], axis), n[2]);
}

Tensor scattered_slices(Use& n) {
  const auto [table, rows] = as_rows(n[0], n[1], 0);
  Shape updates = table.shape();
  updates[0] = element_count(rows.shape());
  return ops::ScatterSlices(0, reduction_of(n))(table, rows.reshape({updates[0]}),
                                                n[2].reshape(updates))
      .reshape(n[0].shape());
}

Tensor one_hot(Use& n) {
  const int64_t depth = n.integer(1);
  const int64_t axis = n.axis(n[0].ndim() + 1);
  const Tensor given = ops::expand_dims(converted(n[0], DType::kInt64), axis);
  const Tensor hot = ops::equal(ops::where(given < 0, given + depth, given),
                                along_axis(iota(given, depth), axis, given));
  return ops::where(hot, slice_at(n[2], 0, 1), slice_at(n[2], 0, 0));
}

Tensor reversed_sequences(Use& n) {
  const int64_t time = n.axis(n[0].ndim(), "time_axis");
  const Tensor steps = along_axis(iota(n[0], n[0].shape()[time]), time, n[0]);
  const Tensor lengths = along_axis(n[1], n.axis(n[0].ndim(), "batch_axis"), n[0]);
  const Tensor from = ops::where(steps < lengths, lengths - 1 - steps, steps);
  return ops::gather_elements(n[0], ops::broadcast_to(from, n[0].shape()), time);
}

}  // namespace

void declare_indexing(Operators& add) {
  add("Gather", gathered);
  add("GatherElements", [](Use& n) {
    const int64_t axis = n.axis(n[0].ndim());
    return ops::gather_elements(n[0], wrapped(n[1], n[0], axis), axis);
  });
  add("GatherND", [](Use& n) {
    const auto [table, rows] = as_rows(n[0], n[1], n.get<int64_t>("batch_dims", 0));
    return ops::gather(table, rows);
  });
  add("Scatter", scattered);
  add("ScatterElements", scattered);
  add("ScatterND", scattered_slices);
  add("OneHot", one_hot);
  add("ReverseSequence", reversed_sequences);
}

}  // namespace shardwright::internal::onnx
