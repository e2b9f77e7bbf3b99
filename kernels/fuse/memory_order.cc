#include "kernels/fuse/memory_order.h"

#include "kernels/fuse/views.h"

namespace shardwright::internal::fuse {

View view_in_order(int buffer, const TensorType& type, const std::vector<int>& order) {
  View view = dense_view(buffer, type);
  if (order.empty()) return view;
  const Shape strides = dense_strides(pick(view, order).shape);
  for (size_t place = 0; place < order.size(); ++place) view.strides[order[place]] = strides[place];
  return view;
}

bool lies_in_order(const View& view, const std::vector<int>& order) {
  return order.empty() ? is_contiguous(view) : is_contiguous(pick(view, order));
}

View dense_in_order(const View& from, DType dtype, const std::vector<int>& order,
                    Emitter& emitter) {
  View to = view_in_order(from.buffer, {dtype, from.shape}, order);
  if (from.dtype == dtype && lies_in_order(from, order)) {
    to.offset = from.offset;
  } else {
    to.buffer = emitter.temporary(dtype, from.shape).buffer;
    emitter.copy(from, to);
  }
  return to;
}

}  // namespace shardwright::internal::fuse
