#include "kernels/library/cudnn_attention.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/promotion.h"
#include "kernels/fuse/expansion.h"
#include "kernels/library/cudnn_attention_layout.h"

namespace shardwright::internal {
namespace {

bool has_dense_mask(const AttentionSpec& spec) {
  return spec.has(AttentionInput::kMask) || spec.has(AttentionInput::kBias);
}

bool has_documents(const AttentionSpec& spec) {
  return spec.has(AttentionInput::kStarts) || spec.has(AttentionInput::kKeyDocuments);
}

bool has_only_cudnn_band(const AttentionSpec& spec, int64_t queries, int64_t keys) {
  return !has_dense_mask(spec) && !has_documents(spec) && !spec.has(AttentionInput::kKeyMask) &&
         cudnn_band(spec, queries, keys);
}

// Each ragged sequence has its band's diagonal through its first query and its first key.
bool fits_ragged_sequences(const AttentionSpec& spec, int64_t queries, int64_t keys) {
  const KeyBand band(spec, queries, keys);
  return !has_dense_mask(spec) && keys > 1 &&
         (spec.diagonal(0) == 0 || (!band.has_lowest && !band.has_highest));
}

// Why the masks need a dense bias, as a clause, or nothing if ragged sequences can express them.
std::string why_not_ragged(const AttentionSpec& spec, const std::vector<TensorType>& inputs,
                           const Target& target, bool is_gradient) {
  if (has_dense_mask(spec)) return "it has a mask or bias for each query and key";
  if (!fits_ragged_sequences(spec, inputs[0].shape[1], inputs[1].shape[1]))
    return "its queries and keys start at different positions";
  if (!target.attention.takes_ragged) return "cuDNN skips padding only on Hopper and Blackwell";
  if (!is_gradient || !has_documents(spec)) return "";
  // In these two cases the workspace would be that of a whole sample for each possible document.
  if (target.deterministic) return "cuDNN's deterministic gradient cannot skip other documents";
  if (inputs[0].shape[3] % 16 != 0 || inputs[2].shape[3] % 16 != 0)
    return "cuDNN skips other documents only for head sizes that are multiples of 16";
  return "";
}

// A dense bias may not change how memory grows with the sequence. So it may be as large as a mask
// that the node is given, or as the gradient's workspace, which is quadratic if deterministic.
bool affords_dense_bias(const AttentionSpec& spec, const std::vector<TensorType>& inputs,
                        const Target& target) {
  constexpr int64_t kNegligibleElements = 1 << 20;
  int64_t most = std::max(kNegligibleElements, 4 * element_count(inputs[0].shape));
  for (const TensorType& input : inputs) most = std::max(most, element_count(input.shape));
  return target.deterministic ||
         element_count(dense_bias_type(spec, inputs, kAttentionOperands).shape) <= most;
}

std::string why_not_these_heads(const std::vector<TensorType>& inputs,
                                const AttentionLimits& limits) {
  if (limits.largest_head == 0) return "the fused kernel needs an Ampere GPU or a later one";
  for (const int64_t size : {inputs[0].shape[3], inputs[2].shape[3]}) {
    if (size % limits.alignment == 0 && size <= limits.largest_head) continue;
    return fmt::format(
        "its heads are of size {}, and on this GPU the fused kernel needs a multiple of {} up to "
        "{}",
        size, limits.alignment, limits.largest_head);
  }
  if (inputs[0].dtype != DType::kBFloat16)
    return "the fused kernel needs bfloat16, as under bf16-mixed";
  if (inputs[0].shape[1] < 2) return "the fused kernel needs more than one position";
  return "";
}

// The types of the forward op's inputs, for a call of either kind.
std::vector<TensorType> forward_types(const Call& call) {
  std::vector<TensorType> types;
  for (int k = 0; k < std::ssize(call.inputs); ++k) {
    if (k < kAttentionOperands || k >= required_attention_inputs(call))
      types.push_back({call.inputs[k].dtype, call.inputs[k].shape});
  }
  return types;
}

void fit_ragged_heads(Call& call, fuse::Emitter& emitter) {
  for (int k = 0; k < required_attention_inputs(call); ++k) {
    View& view = call.inputs[k];
    if (view.shape.size() == 4 && !can_be_ragged(view, call.kind))
      view = emitter.dense_copy(view, DType::kBFloat16);
  }
}

int64_t in_whole_tiles(int64_t extent, int64_t tile) { return (extent + tile - 1) / tile * tile; }

// What cuDNN itself asks for, as measured on its engines for Ampere and Hopper.
int64_t cudnn_engine_bytes(const Call& call, const AttentionLayout& layout, const Target& target) {
  // Tile counters, alignment, and a few descriptors for each sequence.
  const int64_t bookkeeping = (int64_t{1} << 20) + layout.sequences() * 1024;
  if (!layout.is_gradient) return bookkeeping;
  const int64_t heads = layout.batch * layout.heads;
  const int64_t queries = in_whole_tiles(layout.queries, 128);
  const int64_t keys = in_whole_tiles(layout.keys, 128);
  const int64_t width = in_whole_tiles(call.inputs[0].shape[3], 64);
  const int64_t value_width = in_whole_tiles(call.inputs[2].shape[3], 64);
  // dq is summed in float32, beside two statistics for each row.
  int64_t bytes = heads * queries * (target.attention.query_gradient_sums * width + 2) * 4;
  // Grouped heads get a bfloat16 dk and dv for each query head, which are then reduced. For ragged
  // ones, the front end reserves the room of float32.
  if (layout.heads != call.inputs[1].shape[2])
    bytes += heads * keys * (width + value_width) * (layout.masking == Masking::kRagged ? 4 : 2);
  // With no atomics, the gradient of the scores is stored, in bfloat16.
  if (has_flag(call, "deterministic")) bytes += heads * queries * keys * 2;
  return bookkeeping + bytes;
}

}  // namespace

std::string why_not_cudnn_attention(const AttentionSpec& spec,
                                    const std::vector<TensorType>& inputs, const Target& target) {
  if (std::string why = why_not_these_heads(inputs, target.attention); !why.empty()) return why;
  if (spec.dropout_p > 0) return "the fused kernel has no dropout that is the same in every layout";
  if (spec.bias_gradient) return "the fused kernel gives no gradient for a bias";
  if (has_only_cudnn_band(spec, inputs[0].shape[1], inputs[1].shape[1])) return "";
  const std::string why = why_not_ragged(spec, inputs, target, /*is_gradient=*/true);
  if (why.empty() || affords_dense_bias(spec, inputs, target)) return "";
  return fmt::format("{}, so the fused kernel would need a dense bias of {}", why,
                     describe(dense_bias_type(spec, inputs, kAttentionOperands)));
}

std::vector<View> fit_cudnn_attention(Call call, fuse::Emitter& emitter) {
  const AttentionSpec spec = AttentionSpec::from(call.attrs);
  if (const int slot = attention_slot(call, AttentionInput::kSinks); slot >= 0)
    call.inputs[slot] = emitter.dense(call.inputs[slot], DType::kFloat32, call.inputs[slot].shape);
  // A mask that is only repeated for each sample or head makes the dense bias no larger.
  for (const AttentionInput input : {AttentionInput::kMask, AttentionInput::kBias}) {
    if (!spec.has(input)) continue;
    View& view = call.inputs[attention_slot(call, input)];
    for (const int dim : {0, 1}) view.shape[dim] = view.strides[dim] == 0 ? 1 : view.shape[dim];
  }
  const std::vector<TensorType> inputs = forward_types(call);
  if (has_only_cudnn_band(spec, inputs[0].shape[1], inputs[1].shape[1]))
    return emit_attention(std::move(call), emitter);
  const std::string why =
      why_not_ragged(spec, inputs, emitter.target(), call.kind == kAttentionGradCall);
  call.attrs["masking"] = std::string(why.empty() ? "ragged" : "bias");
  if (why.empty()) {
    fit_ragged_heads(call, emitter);
  } else if (!has_dense_mask(spec)) {
    const TensorType bias = dense_bias_type(spec, inputs, kAttentionOperands);
    emitter.note_slow(
        {.kind = "dense_attention_mask",
         .why = "it computes the keys that its masks hide, under a dense bias, since " + why,
         .remedy = "Use a Hopper or Blackwell GPU, heads whose size is a multiple of 16, and no "
                   "--deterministic.",
         .extra_bytes = element_count(bias.shape) * size_of(bias.dtype)});
  }
  return emit_attention(std::move(call), emitter);
}

bool has_cudnn_attention_operands(const Call& call) {
  using enum AttentionInput;
  const AttentionSpec spec = AttentionSpec::from(call.attrs);
  const int required = required_attention_inputs(call);
  if (std::ssize(call.inputs) != required + spec.optional_inputs() || spec.dropout_p > 0 ||
      spec.bias_gradient || spec.has(kQueryDocuments) != spec.has(kKeyDocuments))
    return false;
  const Shape& q = call.inputs[0].shape;
  const int64_t keys = call.inputs[1].shape[1];
  const auto is_sound = [&](AttentionInput input, const Shape& shape, bool broadcasts = false) {
    if (!spec.has(input)) return true;
    const auto fits = [&](int64_t given, int64_t full) {
      return given == full || (broadcasts && given == 1);
    };
    return std::ranges::equal(call.inputs[spec.slot(input, required)].shape, shape, fits);
  };
  const Shape scores = {q[0], q[2], q[1], keys};
  if (!is_sound(kStarts, {q[0], q[1]}) || !is_sound(kQueryDocuments, {q[0], q[1]}) ||
      !is_sound(kKeyDocuments, {q[0], keys}) || !is_sound(kKeyMask, {q[0], keys}) ||
      !is_sound(kMask, scores, true) || !is_sound(kBias, scores, true) || !is_sound(kSinks, {q[2]}))
    return false;
  const auto masking = call.attrs.find("masking");
  if (masking == call.attrs.end()) return has_only_cudnn_band(spec, q[1], keys);
  return masking->second == Attr(std::string("bias")) ||
         (masking->second == Attr(std::string("ragged")) &&
          fits_ragged_sequences(spec, q[1], keys) && has_ragged_strides(call));
}

int64_t cudnn_attention_workspace_bytes(const Call& call, const Target& target) {
  const AttentionLayout layout(call, masking_of(call));
  return std::max(layout.table_bytes + cudnn_engine_bytes(call, layout, target),
                  AttentionLayout(call, Masking::kNone).table_bytes);
}

}  // namespace shardwright::internal
