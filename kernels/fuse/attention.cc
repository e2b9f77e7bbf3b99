// Chooses attention's fused expansion where the device has one, and fits the operands to it.
#include <fmt/format.h>

#include <algorithm>

#include "kernels/attention_workspace.h"
#include "kernels/fuse/expansion.h"

namespace shardwright::internal::fuse {
namespace {

// cuDNN reads 16 bytes at a time.
constexpr int64_t kCudnnAlignment = 8;
constexpr int64_t kCudnnLargestHead = 256;

bool is_log_sum_exp(const View& view) { return view.shape.size() == 3; }

// Whether the library can read [batch, position, head, width] as it lies. A dimension of extent 1
// gets a stride that it accepts.
bool fit_strides(View& view, int64_t alignment) {
  const Shape dense = dense_strides(view.shape);
  for (size_t dim = 0; dim < dense.size(); ++dim) {
    if (view.shape[dim] == 1) view.strides[dim] = dense[dim];
  }
  const auto fits = [&](int64_t stride) {
    return stride >= view.shape.back() && stride % alignment == 0;
  };
  return view.strides.back() == 1 && view.offset % alignment == 0 &&
         std::all_of(view.strides.begin(), view.strides.end() - 1, fits);
}

bool cudnn_applies(const View& query, Emitter& emitter) {
  // cuDNN has no gradient for a single position.
  if (query.dtype != DType::kBFloat16 || query.shape[1] == 1) return false;
  const int64_t width = query.shape.back();
  if (width % kCudnnAlignment == 0 && width <= kCudnnLargestHead) return true;
  emitter.warn(fmt::format(
      "attention with heads of size {} stores its scores: the fused kernel needs a multiple of {} "
      "up to {}",
      width, kCudnnAlignment, kCudnnLargestHead));
  return false;
}

}  // namespace

bool expand_attention(Call call, Emitter& emitter) {
  const View query = call.inputs[0];
  if (call.kind == CallKind::kAttentionGrad && element_count(query.shape) == 0) {
    for (const View& gradient : call.outputs) emitter.fill_with_zeros(gradient);
    return true;
  }
  const bool cuda = emitter.target().device == DeviceKind::kCuda;
  if (!emitter.target().fused_attention || element_count(call.inputs[1].shape) == 0 ||
      (cuda && !cudnn_applies(query, emitter))) {
    return false;
  }

  const DType wide = query.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  const DType dtype = cuda ? query.dtype : wide;
  for (View& view : call.inputs) {
    if (is_log_sum_exp(view)) {
      view = emitter.dense(view, wide, view.shape);
    } else if (view.dtype != dtype || !fit_strides(view, cuda ? kCudnnAlignment : 1)) {
      view = emitter.dense_copy(view, dtype);
    }
  }
  const std::vector<View> wanted = call.outputs;
  for (View& view : call.outputs) {
    const DType written = is_log_sum_exp(view) ? wide : dtype;
    if (view.dtype != written) view = emitter.temporary(written, view.shape);
  }
  if (cuda) call.workspace_bytes = cudnn_attention_workspace_bytes(call);
  emitter.emit(call);
  for (size_t k = 0; k < wanted.size(); ++k) {
    if (call.outputs[k] != wanted[k]) emitter.copy(call.outputs[k], wanted[k]);
  }
  return true;
}

}  // namespace shardwright::internal::fuse
