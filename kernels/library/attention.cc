// Chooses attention's fused expansion where the device has one, and fits the operands to it.
#include <algorithm>

#include "core/expr/body.h"
#include "core/op/registry.h"
#include "kernels/fuse/expansion.h"
#include "kernels/library/attention_workspace.h"

namespace shardwright::internal::fuse {
namespace {

// cuDNN reads 16 bytes at a time.
constexpr int64_t kCudnnAlignment = 8;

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

bool cudnn_applies(const Call& call, Emitter& emitter) {
  const std::string why = why_not_cudnn(call.inputs[0].dtype, call.inputs[0].shape,
                                        hides_keys(call), emitter.target().largest_head);
  if (!why.empty())
    emitter.warn("attention falls back to the pure expansion, and stores its scores: " + why);
  return why.empty();
}

// cuDNN hides keys by adding to their scores.
View bias_from(const View& starts, DType dtype, Emitter& emitter) {
  const std::vector<TensorType> inputs = {{starts.dtype, starts.shape}};
  const Attrs none;
  Body body(inputs, none, 0);
  const Shape shape = {starts.shape[0], starts.shape[1], 1, starts.shape[1]};
  const Exprs at = body.indices(shape);
  const Expr first = binary(Code::kMin, cast(body.load(0, {at[0], at[1]}), DType::kInt64), at[1]);
  // A whole tile of minus infinity would make its running maximum subtract to NaN.
  constexpr double kHidden = -1e30;
  body.store(at,
             select(at[3] < first, body.constant(kHidden, DType::kFloat32),
                    body.constant(0, DType::kFloat32)),
             dtype);
  View bias = emitter.temporary(dtype, shape);
  emitter.emit({.inputs = {starts}, .outputs = {bias}, .body = body.compute()});
  return bias;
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
      (cuda && !cudnn_applies(call, emitter))) {
    return false;
  }

  const DType wide = query.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  const DType dtype = cuda ? query.dtype : wide;
  for (View& view : call.inputs) {
    if (is_integer(view.dtype)) {
      view =
          cuda ? bias_from(view, dtype, emitter) : emitter.dense(view, DType::kInt64, view.shape);
    } else if (is_log_sum_exp(view)) {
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
