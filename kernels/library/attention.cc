#include "kernels/library/attention.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/expr/body.h"
#include "kernels/fuse/expansion.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
namespace {

std::string why_not_fused_attention(const std::vector<TensorType>& inputs, const Target& target) {
  const AttentionLimits& limits = target.attention;
  const auto& [dtype, query] = inputs[0];
  if (limits.largest_head == 0) return "the fused kernel needs an Ampere GPU or a later one";
  if (query.back() % limits.alignment != 0 || query.back() > limits.largest_head) {
    return fmt::format(
        "its heads are of size {}, and on this GPU the fused kernel needs a multiple of {} up to "
        "{}",
        query.back(), limits.alignment, limits.largest_head);
  }
  if (limits.needs_bfloat16 && dtype != DType::kBFloat16)
    return "the fused kernel needs bfloat16, as under bf16-mixed";
  if (query[1] < limits.least_queries) return "the fused kernel needs more than one position";
  // A node's mask is its last input, and the only one of integers.
  if (is_integer(inputs.back().dtype) && query[1] % limits.mask_tile != 0) {
    return fmt::format("it is packed over {} tokens, and the fused kernel needs a multiple of {}",
                       query[1], limits.mask_tile);
  }
  return "";
}

bool is_log_sum_exp(const View& view) { return view.shape.size() == 3; }

// Whether the library can read [batch, position, head, width] without a copy. A dimension of
// extent 1 gets a stride that the library accepts.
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

// The bias that masks the keys before each query's first.
View bias_from(const View& starts, DType dtype, fuse::Emitter& emitter) {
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

std::vector<View> fit_attention(Call call, fuse::Emitter& emitter) {
  const AttentionLimits& limits = emitter.target().attention;
  const DType wide = call.inputs[0].dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  const DType dtype = limits.needs_bfloat16 ? DType::kBFloat16 : wide;
  for (View& view : call.inputs) {
    if (is_integer(view.dtype)) {
      view = limits.masks_by_bias ? bias_from(view, dtype, emitter)
                                  : emitter.dense(view, DType::kInt64, view.shape);
    } else if (is_log_sum_exp(view)) {
      view = emitter.dense(view, wide, view.shape);
    } else if (view.dtype != dtype || !fit_strides(view, limits.alignment)) {
      view = emitter.dense_copy(view, dtype);
    }
  }
  std::vector<View> wanted = call.outputs;
  for (View& view : call.outputs) {
    const DType written = is_log_sum_exp(view) ? wide : dtype;
    if (view.dtype != written) view = emitter.temporary(written, view.shape);
  }
  emitter.emit(call);
  for (size_t k = 0; k < wanted.size(); ++k) {
    if (call.outputs[k] != wanted[k]) emitter.copy(call.outputs[k], wanted[k]);
  }
  return wanted;
}

bool has_attention_operands(const Call& call, const Target& target) {
  if (!has_attr<bool>(call, "causal") || !has_attr<double>(call, "scale")) return false;
  const size_t mask = target.attention.masks_by_bias ? 4 : 2;
  if (call.kind == kAttentionCall)
    return has_dimensions(call, {4, 4, 4}, {4, 3}) || has_dimensions(call, {4, 4, 4, mask}, {4, 3});
  return has_dimensions(call, {4, 4, 4, 4, 3, 4}, {4, 4, 4}) ||
         has_dimensions(call, {4, 4, 4, 4, 3, 4, mask}, {4, 4, 4});
}

bool has_attention_types(const Call& call, const Target& target) {
  const DType result = call.outputs[0].dtype;
  return call.inputs[0].dtype == result && call.inputs[1].dtype == result &&
         (target.attention.needs_bfloat16 ? result == DType::kBFloat16 : is_wide_float(result));
}

// The forward pass has two matmuls and the backward pass four. Recomputed scores do not count.
int64_t attention_flops(const Call& call) {
  const int64_t matmuls = call.kind == kAttentionCall ? 2 : 4;
  const int64_t each = 2 * element_count(call.inputs[0].shape) * call.inputs[1].shape[1];
  return matmuls * each / (attr<bool>(call.attrs, "causal") ? 2 : 1);
}

double attention_seconds(const Call& call, const KernelTimes& times) {
  // The gradient has a fifth matmul, which recomputes the scores.
  const double recomputation = call.kind == kAttentionCall ? 1 : 1.25;
  return times.attention(static_cast<double>(attention_flops(call)) * recomputation,
                         static_cast<double>(call.inputs[1].shape[1]),
                         size_of(call.inputs[0].dtype));
}

int64_t whole_tiles(int64_t extent, int64_t tile) { return (extent + tile - 1) / tile * tile; }

}  // namespace

int64_t cudnn_attention_workspace_bytes(const Call& call) {
  // Tile counters, descriptors and alignment.
  constexpr int64_t kBookkeepingBytes = int64_t{1} << 20;
  if (call.kind == kAttentionCall) return kBookkeepingBytes;
  const Shape& q = call.inputs[0].shape;
  const Shape& k = call.inputs[1].shape;
  const int64_t heads = q[0] * q[2];
  const int64_t width = whole_tiles(q[3], 64);
  // dq is summed in float32, beside two statistics for each row. Ampere's engines keep two sums.
  int64_t floats = heads * whole_tiles(q[1], 128) * (2 * width + 2);
  // Grouped heads get a bfloat16 dk and dv for each query head, which are then reduced.
  if (q[2] != k[2]) floats += heads * whole_tiles(k[1], 128) * width;
  // With no atomics, the gradient of the scores is stored, in bfloat16.
  if (has_flag(call, "deterministic"))
    floats += heads * whole_tiles(q[1], 128) * whole_tiles(k[1], 128) / 2;
  return kBookkeepingBytes + floats * size_of(DType::kFloat32);
}

LibraryCallEntry attention_call() {
  return {
      .kind = kAttentionCall,
      .listing = {.library = "dnn",
                  .needs = {"blas"},
                  .nodes = {{"attention", {"Attention", "PackedAttention"}}},
                  .expansions = {{"BLAS", {"OpenBLAS"}, DeviceKind::kCpu},
                                 vendor_expansion("cuDNN", DeviceKind::kCuda),
                                 {kPure}},
                  .probe = why_not_fused_attention},
      .is_enabled = [](const Target& target) { return target.fused_attention; },
      .fallback_warning =
          "attention falls back to the pure expansion, whose memory is quadratic in the sequence",
      .fit = fit_attention,
      .workspace_bytes =
          [](const Call& call, const Target& target) {
            return target.attention.needs_workspace ? cudnn_attention_workspace_bytes(call) : 0;
          },
      .has_operands = has_attention_operands,
      .has_types = has_attention_types,
      .matrix_flops = attention_flops,
      .seconds = attention_seconds,
  };
}

// The gradient has the forward call's probe, so that both are fused or neither is.
LibraryCallEntry attention_grad_call() {
  LibraryCallEntry entry = attention_call();
  entry.kind = kAttentionGradCall;
  entry.listing = {.probe = why_not_fused_attention};
  entry.empty_input = EmptyInput::kGivesZeros;
  entry.writes_strided_outputs = true;
  return entry;
}

}  // namespace shardwright::internal
