#include "kernels/library/attention.h"

#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/base/promotion.h"
#include "core/ops/attention_parts.h"
#include "kernels/fuse/expansion.h"
#include "kernels/fuse/views.h"
#include "kernels/library/blockwise_attention.h"
#include "kernels/library/cudnn_attention.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
namespace {

std::string why_not_fused_attention(const std::vector<TensorType>& inputs, const Attrs& attrs,
                                    const Target& target) {
  if (target.attention.takes_every_form) return "";
  return why_not_cudnn_attention(AttentionSpec::from(attrs), inputs, target);
}

std::string why_not_fused_attention_grad(const std::vector<TensorType>& inputs, const Attrs& attrs,
                                         const Target& target) {
  std::vector<TensorType> forward = inputs;
  forward.erase(forward.begin() + kAttentionOperands, forward.begin() + kAttentionGradOperands);
  return why_not_fused_attention(forward, attrs, target);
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

std::vector<View> fit_attention(Call call, fuse::Emitter& emitter) {
  if (!emitter.target().attention.takes_every_form)
    return fit_cudnn_attention(std::move(call), emitter);
  fit_optional_attention_inputs(call, emitter);
  return emit_attention(std::move(call), emitter);
}

// The type of an optional input in a call whose log-sum-exp has the type `wide`.
DType optional_input_type(AttentionInput input, DType wide) {
  using enum AttentionInput;
  if (input == kKeyMask || input == kMask) return DType::kBool;
  return input == kBias || input == kSinks ? wide : DType::kInt64;
}

bool has_attention_heads(const Call& call) {
  const Shape& q = call.inputs[0].shape;
  const Shape& v = call.inputs[2].shape;
  if (q.size() != 4 || v.size() != 4 || v[0] != q[0] || v[2] < 1 || q[2] % v[2] != 0) return false;
  const Shape k = {v[0], v[1], v[2], q[3]};
  const Shape y = {q[0], q[1], q[2], v[3]};
  const Shape lse = {q[0], q[2], q[1]};
  const auto begin_with = [](const std::vector<View>& views, const std::vector<Shape>& shapes) {
    const auto fits = [](const Shape& shape, const View& view) {
      return view.shape == shape &&
             (is_log_sum_exp(view) ? fuse::is_contiguous(view) : view.strides.back() == 1);
    };
    return views.size() >= shapes.size() &&
           std::equal(shapes.begin(), shapes.end(), views.begin(), fits);
  };
  return call.kind == kAttentionCall
             ? begin_with(call.inputs, {q, k, v}) && begin_with(call.outputs, {y, lse})
             : begin_with(call.inputs, {q, k, v, y, lse, y}) && begin_with(call.outputs, {q, k, v});
}

bool has_attention_operands(const Call& call, const Target& target) {
  const int required = required_attention_inputs(call);
  if (!has_attention_attributes(call, required) || !has_attention_heads(call)) return false;
  const AttentionSpec spec = AttentionSpec::from(call.attrs);
  const bool is_gradient = call.kind == kAttentionGradCall;
  if (call.outputs.size() != (!is_gradient ? 2 : spec.bias_gradient ? 4 : 3)) return false;
  if (!target.attention.takes_every_form) return has_cudnn_attention_operands(call);
  if (is_gradient && spec.bias_gradient) {
    const View& bias = call.inputs[spec.slot(AttentionInput::kBias, required)];
    const View& gradient = call.outputs.back();
    if (gradient.shape != bias.shape || gradient.dtype != bias.dtype ||
        !fuse::is_contiguous(gradient))
      return false;
  }
  const Shape& q = call.inputs[0].shape;
  return has_optional_attention_inputs(call, required, {q[0], q[2], q[1], call.inputs[1].shape[1]});
}

bool has_attention_types(const Call& call, const Target& target) {
  const DType result = call.outputs[0].dtype;
  return call.inputs[0].dtype == result && call.inputs[1].dtype == result &&
         (target.attention.needs_bfloat16 ? result == DType::kBFloat16 : is_wide_float(result));
}

// The backward pass has twice the forward pass's matmuls. Recomputed scores do not count.
int64_t attention_call_flops(const Call& call) {
  return attention_flops(AttentionSpec::from(call.attrs), call.inputs[0].shape,
                         call.inputs[2].shape) *
         (call.kind == kAttentionCall ? 1 : 2);
}

double attention_seconds(const Call& call, const KernelTimes& times) {
  // The gradient has a fifth matmul, which recomputes the scores.
  const double recomputation = call.kind == kAttentionCall ? 1 : 1.25;
  return times.attention(static_cast<double>(attention_call_flops(call)) * recomputation,
                         AttentionSpec::from(call.attrs).band_width(call.inputs[1].shape[1]),
                         size_of(call.inputs[0].dtype));
}

SlowNode blockwise_slow_path(const Call& refused) {
  const char* remedy = "Use a head size and a form of attention that the fused kernel takes.";
  if (AttentionSpec::from(refused.attrs).dropout_p > 0) remedy = "Set attention's dropout to 0.";
  if (refused.inputs[0].dtype != DType::kBFloat16) remedy = "Set the precision to bf16-mixed.";
  return {.kind = "blockwise_attention",
          .why = "it runs a block of queries at a time on matmuls",
          .remedy = remedy,
          .fast = refused};
}

}  // namespace

void fit_optional_attention_inputs(Call& call, fuse::Emitter& emitter) {
  const AttentionSpec spec = AttentionSpec::from(call.attrs);
  for (int kind = 0; kind < kAttentionInputKinds; ++kind) {
    const auto input = static_cast<AttentionInput>(kind);
    if (!spec.has(input)) continue;
    View& view = call.inputs[spec.slot(input, required_attention_inputs(call))];
    // A mask that is only repeated along a dimension is not copied along it.
    if (input == AttentionInput::kMask || (input == AttentionInput::kBias && !spec.bias_gradient)) {
      for (size_t dim = 0; dim + 1 < view.shape.size(); ++dim) {
        if (view.strides[dim] == 0) view.shape[dim] = 1;
      }
    }
    view = emitter.dense(view, optional_input_type(input, widen(call.inputs[0].dtype)), view.shape);
  }
}

std::vector<View> emit_attention(Call call, fuse::Emitter& emitter) {
  const AttentionLimits& limits = emitter.target().attention;
  const DType wide = widen(call.inputs[0].dtype);
  const DType dtype = limits.needs_bfloat16 ? DType::kBFloat16 : wide;
  for (int slot = 0; slot < required_attention_inputs(call); ++slot) {
    View& view = call.inputs[slot];
    if (is_log_sum_exp(view)) {
      view = emitter.dense(view, wide, view.shape);
    } else if (view.dtype != dtype || !fit_strides(view, limits.alignment)) {
      view = emitter.dense_copy(view, dtype);
    }
  }
  std::vector<View> wanted = call.outputs;
  for (View& view : call.outputs) {
    // A bias has a gradient only where the heads are wide.
    const DType written = is_log_sum_exp(view) ? wide : dtype;
    if (view.dtype != written || view.strides != dense_strides(view.shape))
      view = emitter.temporary(written, view.shape);
  }
  emitter.emit(call);
  for (size_t k = 0; k < wanted.size(); ++k) {
    if (call.outputs[k] != wanted[k]) emitter.copy(call.outputs[k], wanted[k]);
  }
  return wanted;
}

bool has_attention_attributes(const Call& call, int required) {
  using enum AttentionInput;
  AttentionSpec spec;
  try {
    spec = AttentionSpec::from(call.attrs);
    check_attention_settings(spec);
  } catch (const Error&) {
    return false;
  }
  return call.attrs.contains("scale") && call.attrs.contains("causal") &&
         spec.inputs >> kAttentionInputKinds == 0 &&
         std::ssize(call.inputs) == required + spec.optional_inputs() &&
         spec.has(kQueryDocuments) == spec.has(kKeyDocuments) &&
         spec.has(kDropoutRows) == (spec.dropout_p > 0) &&
         spec.has(kDropoutSeed) == (spec.dropout_p > 0) && (spec.has(kBias) || !spec.bias_gradient);
}

bool has_optional_attention_inputs(const Call& call, int required, const Shape& scores) {
  using enum AttentionInput;
  const AttentionSpec spec = AttentionSpec::from(call.attrs);
  const auto is_sound = [&](AttentionInput input, Shape shape) {
    if (!spec.has(input)) return true;
    const View& view = call.inputs[spec.slot(input, required)];
    if (shape.size() == 4 && view.shape.size() == 4) {
      for (size_t dim = 0; dim < 3; ++dim) {
        if (view.shape[dim] == 1) shape[dim] = 1;
      }
    }
    return view.shape == shape && fuse::is_contiguous(view) &&
           view.dtype == optional_input_type(input, widen(call.inputs[0].dtype));
  };
  const Shape by_query = {scores[0], scores[2]};
  const Shape by_key = {scores[0], scores[3]};
  return is_sound(kStarts, by_query) && is_sound(kQueryDocuments, by_query) &&
         is_sound(kKeyDocuments, by_key) && is_sound(kKeyMask, by_key) && is_sound(kMask, scores) &&
         is_sound(kBias, scores) && is_sound(kSinks, {scores[1]}) &&
         is_sound(kDropoutRows, {scores[0], scores[1], scores[2]}) && is_sound(kDropoutSeed, {2});
}

int64_t attention_flops(const AttentionSpec& spec, const Shape& q, const Shape& v) {
  const double scores = static_cast<double>(q[0] * q[1] * q[2]) * static_cast<double>(v[1]);
  return std::llround(2 * scores * static_cast<double>(q[3] + v[3]) * spec.band_share(q[1], v[1]));
}

std::string why_attention_is_blockwise(const Ir& ir, const Node& node, const Target& target) {
  if (!target.fused_attention) return "the fused kernel is turned off";
  return entry_of(*node.op)->listing.why_not(ir.types(node.inputs), node.attrs, target);
}

LibraryCallEntry attention_call() {
  return {
      .kind = kAttentionCall,
      .listing = {.library = "dnn",
                  .needs = {"blas"},
                  .nodes = {{"attention",
                             {"Attention", "PackedAttention", "MaskedAttention",
                              "ScaledDotProductAttention", "FlashAttention"}}},
                  .expansions = {{"BLAS", {"OpenBLAS"}, DeviceKind::kCpu},
                                 vendor_expansion("cuDNN", DeviceKind::kCuda),
                                 {kPure}},
                  .probe = why_not_fused_attention},
      .is_enabled = [](const Target& target) { return target.fused_attention; },
      .slow_path = blockwise_slow_path,
      .fit = fit_attention,
      .fit_fallback = emit_blockwise_attention,
      .workspace_bytes =
          [](const Call& call, const Target& target) {
            return target.attention.takes_every_form
                       ? 0
                       : cudnn_attention_workspace_bytes(call, target);
          },
      .has_operands = has_attention_operands,
      .has_types = has_attention_types,
      .matrix_flops = attention_call_flops,
      .seconds = attention_seconds,
  };
}

// The blockwise gradient reads neither y nor lse, so it may follow a fused forward pass.
LibraryCallEntry attention_grad_call() {
  LibraryCallEntry entry = attention_call();
  entry.kind = kAttentionGradCall;
  entry.listing = {.probe = why_not_fused_attention_grad};
  entry.empty_input = EmptyInput::kGivesZeros;
  entry.writes_strided_outputs = true;
  return entry;
}

}  // namespace shardwright::internal
