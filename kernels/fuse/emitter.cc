#include <algorithm>

#include "kernels/fuse/call_memo.h"
#include "kernels/fuse/expansion.h"
#include "kernels/fuse/iteration_space.h"
#include "kernels/fuse/views.h"

namespace shardwright::internal::fuse {

void Emitter::emit(Call call) {
  if (call.kind == CallKind::kGenerated) {
    const std::vector<int> buffers = renumber_buffers(call);
    call = remembered(coalesced_, call, coalesce_in_memory_order);
    restore_buffers(call, buffers);
  }
  call.name = name_;
  steps_.list.push_back({std::move(call), role_});
}

std::vector<View> Emitter::emit_with_dense_inputs(Call call) {
  for (View& view : call.inputs) {
    if (element_count(view.shape) > 0) view = dense(view, view.dtype, view.shape);
  }
  std::vector<View> outputs = call.outputs;
  emit(std::move(call));
  return outputs;
}

void Emitter::note_slow(SlowNode slow) {
  slow.node = name_;
  steps_.slow_nodes.push_back(std::move(slow));
}

View Emitter::temporary(DType dtype, const Shape& shape) {
  graph_->values.push_back({{dtype, shape}});
  return dense_view(static_cast<int>(graph_->values.size()) - 1, {dtype, shape});
}

void Emitter::copy(const View& from, const View& to) {
  if (element_count(to.shape) > 0) emit(conversion(from, to));
}

View Emitter::dense_copy(const View& from, DType dtype) {
  View to = temporary(dtype, from.shape);
  copy(from, to);
  return to;
}

View Emitter::dense(const View& from, DType dtype, const Shape& shape) {
  const View source = from.dtype == dtype && is_contiguous(from) ? from : dense_copy(from, dtype);
  return {source.buffer, dtype, source.offset, shape, dense_strides(shape)};
}

void Emitter::fill_with_zeros(const View& view) {
  // A load from an empty tensor reads as zero.
  View nothing = view;
  std::fill(nothing.shape.begin(), nothing.shape.end(), 0);
  copy(nothing, view);
}

Steps Emitter::finish() {
  steps_.buffers.reserve(graph_->values.size());
  for (Value& value : graph_->values) steps_.buffers.push_back(std::move(value.type));
  steps_.live_out.resize(steps_.buffers.size());
  return std::move(steps_);
}

}  // namespace shardwright::internal::fuse
