#include "parallel/chunking/ignored_rows.h"

#include <algorithm>

#include "core/op/builders.h"
#include "core/ops/losses.h"
#include "core/ops/ops.h"

namespace shardwright::internal {
namespace {

bool have_one_origin(const Origin& a, const Origin& b) {
  return a.user_op == b.user_op && a.name == b.name;
}

}  // namespace

std::optional<IgnoredRows> find_ignored_rows(const SpmdGraph& spmd, const Logits& logits) {
  const auto is_forward = [&](int n) { return spmd.nodes[n].node.origin.role == Role::kForward; };
  const auto first = std::ranges::find_if(logits.sinks, is_forward);
  if (first == logits.sinks.end()) return std::nullopt;
  const Origin& loss = spmd.nodes[*first].node.origin;
  const auto is_of_loss = [&](const Node& node) { return have_one_origin(node.origin, loss); };
  const TensorLayout& layout = spmd.values[spmd.nodes[*first].node.outputs[0]].layout;
  const Shape shape = global_shape(layout);
  const RowDims dims = leading_dims(shape, shape.size());
  for (const int sink : logits.sinks) {
    const Node& node = spmd.nodes[sink].node;
    if (is_forward(sink) && (!is_of_loss(node) || logits.nodes.at(sink).outputs[0] != dims ||
                             spmd.values[node.outputs[0]].layout.dims != layout.dims))
      return std::nullopt;
  }
  std::vector<int> masks;
  for (int n = 0; n < std::ssize(spmd.nodes); ++n) {
    const Node& node = spmd.nodes[n].node;
    if (!is_of_loss(node) || logits.nodes.contains(n) || node.inputs.empty()) continue;
    // A gradient that reads recomputed logits needs every row's maximum and sum.
    const Shape result = global_shape(spmd.values[node.outputs[0]].layout);
    if (result.size() == shape.size() && element_count(result) > element_count(shape))
      return std::nullopt;
    if (is_forward(n) && node.attrs.contains(kIgnoredRowsAttr)) masks.push_back(node.outputs[0]);
  }
  if (dims.empty() || masks.size() != 1 || spmd.values[masks[0]].layout.dims != layout.dims)
    return std::nullopt;
  return IgnoredRows{masks[0], dims};
}

bool may_skip_rows_of(const SpmdGraph& spmd, const Logits& logits, const IgnoredRows& ignored,
                      int n) {
  while (!logits.sinks.contains(n)) {
    const SpmdNode& node = spmd.nodes[n];
    if (node.transfer < 0 && !node.free) {
      const Node& mask = spmd.nodes[spmd.values[ignored.value].node].node;
      return have_one_origin(node.node.origin, mask.origin);
    }
    n = spmd.values[node.node.inputs[0]].node;
  }
  return true;
}

// A graph of ordinary ops, whose inputs and outputs are buffers of the list.
class RowSorter::SmallGraph {
 public:
  explicit SmallGraph(const RowSorter& sorter) : sorter_(sorter) { ir_->origin = sorter.origin_; }

  Tensor input(BufferPlace place, DType dtype, const Shape& shape) {
    const int value = ir_->append({.op = &builtin_op("Input")}, {{dtype, shape}})[0];
    places_[value] = place;
    return TensorAccess::make(ir_, value);
  }

  BufferPlace output(const Tensor& tensor, std::optional<BufferPlace> place = std::nullopt) {
    outputs_.push_back(TensorAccess::value(tensor));
    return places_[outputs_.back()] =
               place ? *place : add_buffer(sorter_.list_, {tensor.dtype(), tensor.shape()});
  }

  void add_to_list() const {
    splice(expand_and_fuse(*ir_, outputs_, sorter_.target_), places_, sorter_.list_);
  }

 private:
  const RowSorter& sorter_;
  std::shared_ptr<Ir> ir_ = std::make_shared<Ir>();
  std::map<int, BufferPlace> places_;
  std::vector<int> outputs_;
};

void RowSorter::find_order(BufferPlace ignored) {
  SmallGraph graph(*this);
  const Tensor is_ignored = graph.input(ignored, DType::kBool, {rows_});
  const Tensor wanted = ops::logical_not(is_ignored).astype(DType::kInt64);
  const Tensor count = wanted.sum();
  const Tensor so_far = apply("CumSum", {wanted}, {{"axis", int64_t{0}}});
  const Tensor row = iota(wanted, rows_);
  const Tensor place = ops::where(is_ignored, count + row - so_far, so_far - 1);
  // The library scatters only floats, and a float64 holds any row's number.
  const Tensor order = apply("ScatterAdd", {row.astype(DType::kFloat64), place},
                             {{"axis", int64_t{0}}, {"shape", Shape{rows_}}});
  const Tensor chunk_begin = place - ops::remainder(place, chunk_rows_);
  count_ = graph.output(count);
  order_ = graph.output(order.astype(DType::kInt64));
  sources_ = graph.output(ops::where(chunk_begin < ops::maximum(count, 1), place, -1));
  graph.add_to_list();
}

BufferPlace RowSorter::sorted(const RowTensor& tensor) {
  SmallGraph graph(*this);
  const Tensor rows = graph.input(tensor.place, tensor.dtype, {rows_, tensor.pitch});
  const BufferPlace place =
      graph.output(ops::gather(rows, graph.input(order_, DType::kInt64, {rows_}), 0));
  graph.add_to_list();
  return place;
}

BufferPlace RowSorter::to_restore(const RowTensor& tensor) {
  return restored_.emplace_back(add_buffer(list_, {tensor.dtype, {rows_, tensor.pitch}}), tensor)
      .first;
}

// A gather gives zeros for an id that is outside its table.
void RowSorter::restore_order() {
  SmallGraph graph(*this);
  const Tensor sources = graph.input(sources_, DType::kInt64, {rows_});
  for (const auto& [place, tensor] : restored_) {
    const Tensor rows = graph.input(place, tensor.dtype, {rows_, tensor.pitch});
    graph.output(ops::gather(rows, sources, 0), tensor.place);
  }
  graph.add_to_list();
}

}  // namespace shardwright::internal
