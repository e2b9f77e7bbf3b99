#include "kernels/library/cudnn_attention_layout.h"

#include <algorithm>

namespace shardwright::internal {
namespace {

int64_t rounded_up(int64_t extent, int64_t multiple) {
  return (extent + multiple - 1) / multiple * multiple;
}

// cuDNN's batch size is fixed, and each unused sequence costs it a little time. With more documents
// than this, our own kernel computes the shortest, which have little work.
int64_t most_documents(int64_t batch, int64_t queries) {
  constexpr int64_t kTokensPerDocument = 64;
  constexpr int64_t kLeastPerSample = 8;
  // A sequence's number may be a block's index in y or z, which is 16 bits wide.
  constexpr int64_t kMostSequences = 1 << 15;
  const int64_t wanted = std::max(queries / kTokensPerDocument, kLeastPerSample);
  return std::max<int64_t>(std::min(wanted, kMostSequences / batch), 1);
}

}  // namespace

Masking masking_of(const Call& call) {
  if (!call.attrs.contains("masking")) return Masking::kBand;
  return attr<std::string>(call.attrs, "masking") == "ragged" ? Masking::kRagged : Masking::kBias;
}

KeyBand::KeyBand(const AttentionSpec& spec, int64_t queries, int64_t keys)
    : lowest(-queries), highest(keys) {
  const int64_t shift = spec.diagonal(0);
  if (spec.window_left >= 0) lowest = std::clamp(shift - spec.window_left, -queries, keys);
  if (spec.causal || spec.window_right >= 0)
    highest = std::clamp(shift + (spec.causal ? 0 : spec.window_right), -queries, keys);
  has_lowest = queries - 1 + lowest > 0;
  has_highest = highest < keys - 1;
}

std::optional<CudnnBand> cudnn_band(const AttentionSpec& spec, int64_t queries, int64_t keys) {
  const KeyBand band(spec, queries, keys);
  if (!band.has_lowest && !band.has_highest) return CudnnBand{};
  if (band.has_lowest && queries > keys) return std::nullopt;
  const bool from_bottom_right = keys > queries && spec.diagonal(0) == keys - queries;
  const int64_t diagonal = from_bottom_right ? keys - queries : 0;
  if (band.lowest > diagonal || band.highest < diagonal) return std::nullopt;
  // NVIDIA tests a left bound only together with a right one.
  CudnnBand bounds{.right = band.highest - diagonal, .from_bottom_right = from_bottom_right};
  if (band.has_lowest) bounds.left = diagonal - band.lowest + 1;
  return bounds;
}

TensorType dense_bias_type(const AttentionSpec& spec, const std::vector<TensorType>& inputs,
                           int required) {
  using enum AttentionInput;
  TensorType bias{DType::kBFloat16, {1, 1, inputs[0].shape[1], inputs[1].shape[1]}};
  if (spec.has(kStarts) || spec.has(kKeyDocuments) || spec.has(kKeyMask))
    bias.shape[0] = inputs[0].shape[0];
  for (const AttentionInput input : {kMask, kBias}) {
    if (!spec.has(input)) continue;
    const TensorType& given = inputs[spec.slot(input, required)];
    for (const int dim : {0, 1}) bias.shape[dim] = std::max(bias.shape[dim], given.shape[dim]);
    // A large bias, such as ALiBi's, would lose its meaning in 8 bits of precision.
    if (input == kBias && given.dtype != DType::kBFloat16) bias.dtype = DType::kFloat32;
  }
  return bias;
}

// The tokens of all samples must be evenly spaced, and must not interleave. A gradient shares its
// value's offsets, and its float32 sums get its strides, gaps included. So there all are dense.
bool can_be_ragged(const View& heads, CallKind kind) {
  const Shape& shape = heads.shape;
  const Shape& strides = heads.strides;
  const int64_t token = shape[2] * (shape[2] == 1 ? shape[3] : strides[2]);
  if (shape[0] > 1 && strides[0] != shape[1] * strides[1]) return false;
  if (kind == kAttentionCall) return strides[1] >= token;
  return strides[1] == token && token == shape[2] * shape[3];
}

bool has_ragged_strides(const Call& call) {
  const auto suits = [&](const View& view) {
    return view.shape.size() != 4 || can_be_ragged(view, call.kind);
  };
  return std::all_of(call.inputs.begin(), call.inputs.begin() + required_attention_inputs(call),
                     suits) &&
         std::ranges::all_of(call.outputs, suits);
}

AttentionLayout::AttentionLayout(const Call& call, Masking how)
    : spec(AttentionSpec::from(call.attrs)),
      masking(how),
      is_gradient(call.kind == kAttentionGradCall),
      batch(call.inputs[0].shape[0]),
      queries(call.inputs[0].shape[1]),
      keys(call.inputs[1].shape[1]),
      heads(call.inputs[0].shape[2]),
      band(spec, queries, keys),
      total_queries(rounded_up(batch * queries, 128)),
      total_keys(rounded_up(batch * keys, 128)),
      tile(std::min<int64_t>(64, rounded_up(std::max(queries, keys), 16))) {
  if (masking == Masking::kBand) return;
  if (masking == Masking::kRagged &&
      (spec.has(AttentionInput::kStarts) || spec.has(AttentionInput::kKeyDocuments))) {
    sequences_per_sample = most_documents(batch, queries);
  }
  add_own_tables();
  if (masking != Masking::kNone) add_cudnn_tables(call);
}

void AttentionLayout::add_table(const std::string& name, DType dtype, const Shape& shape) {
  View& view = tables[name] = dense_view(0, {dtype, shape});
  view.offset = table_bytes / size_of(dtype);
  table_bytes = rounded_up(reach(view), kBufferAlignment);
}

// kernels/cuda/handwritten/attention_tables.cc says what each table holds.
void AttentionLayout::add_own_tables() {
  add_table("SPAN", DType::kInt32, {batch, queries, 2});
  add_table("QUERY_TILE", DType::kInt32, {batch, rounded_up(queries, tile) / tile, 3});
  add_table("KEY_TILE", DType::kInt32, {batch, rounded_up(keys, tile) / tile, 3});
  if (is_gradient) add_table("DOTS", DType::kFloat32, {batch, heads, queries});
  if (is_gradient && spec.has(AttentionInput::kBias))
    add_table("WEIGHT_SUMS", DType::kFloat32, {batch, heads, queries});
  if (masking == Masking::kBias) return;
  add_table("KEY_LINK", DType::kUInt8, {batch, keys});
  add_table("RUN", DType::kInt32, {batch, keys, 2});
  add_table("RUN_COUNT", DType::kInt32, {batch});
  add_table("GAPLESS", DType::kUInt8, {batch, queries});
}

void AttentionLayout::add_cudnn_tables(const Call& call) {
  add_table("DELEGATED", DType::kUInt8, {batch, queries});
  add_table("STATISTICS", DType::kFloat32, {total_queries * heads});
  // Each row is a tensor of cuDNN's, which starts on a multiple of 16 bytes.
  const int64_t row = rounded_up(sequences() + 1, 4);
  add_table("LENGTHS", DType::kInt32, {2, row});
  if (masking == Masking::kBias) {
    std::vector<TensorType> types;
    types.reserve(call.inputs.size());
    for (const View& view : call.inputs) types.push_back({view.dtype, view.shape});
    const TensorType bias = dense_bias_type(spec, types, required_attention_inputs(call));
    add_table("DENSE_BIAS", bias.dtype, bias.shape);
    return;
  }
  add_table("OFFSETS", DType::kInt64, {kRaggedTensors, row});
  add_table("QUERY_LINK", DType::kUInt8, {batch, queries});
  add_table("KEY_DELEGATED", DType::kUInt8, {batch, keys});
  add_table("SEQUENCE", DType::kInt32, {batch, sequences_per_sample, 4});
  add_table("SEQUENCE_COUNT", DType::kInt32, {batch});
}

}  // namespace shardwright::internal
