#include "kernels/library/blockwise_attention.h"

#include <algorithm>

#include "core/base/promotion.h"
#include "kernels/fuse/expansion.h"
#include "kernels/fuse/views.h"
#include "kernels/library/attention.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
namespace {

// So many queries fill a matmul's tile, and repay the reading of the keys and values.
constexpr int64_t kBlockQueries = 128;
// A block's keys begin at a multiple of this, which keeps its operands aligned.
constexpr int64_t kKeyAlignment = 64;
// Each number of keys needs its own kernels, so blocks are widened to one of about this many.
constexpr int64_t kBlockWidths = 8;
// A block has half as many scores as q has elements, and so is small beside the activations. With
// fewer scores than the least a launch costs more than the work, and past the most nothing is
// gained.
constexpr int64_t kLeastBlockScores = int64_t{1} << 22;
constexpr int64_t kMostBlockScores = int64_t{1} << 27;

int64_t next_multiple(int64_t number, int64_t step) { return (number + step - 1) / step * step; }

int64_t largest_divisor_within(int64_t number, int64_t most) {
  int64_t divisor = std::clamp<int64_t>(most, 1, number);
  while (number % divisor != 0) --divisor;
  return divisor;
}

// A view of [batch, position, heads, size] as [batch, key head, position, group, size].
View by_key_head(const View& heads, int64_t key_heads) {
  const Shape& shape = heads.shape;
  const Shape& strides = heads.strides;
  const int64_t group = shape[2] / key_heads;
  return {heads.buffer,
          heads.dtype,
          heads.offset,
          {shape[0], key_heads, shape[1], group, shape[3]},
          {strides[0], strides[2] * group, strides[1], strides[2], strides[3]}};
}

BlockwiseWork work_of_blockwise_call(const Call& call) {
  return blockwise_work(AttentionSpec::from(call.attrs), BlockwiseSizes::of_call(call),
                        call.inputs[0].dtype, call.kind == kBlockwiseAttentionGradCall);
}

bool has_blockwise_operands(const Call& call, const Target& /*target*/) {
  const int required = required_blockwise_inputs(call);
  if (!has_attention_attributes(call, required) || call.inputs[0].shape.size() != 5 ||
      call.inputs[2].shape.size() != 4) {
    return false;
  }
  const auto [b, kv, g, s, t, d, e] = BlockwiseSizes::of_call(call);
  if (std::min({b, kv, g, s, t, d, e}) < 1) return false;
  const AttentionSpec spec = AttentionSpec::from(call.attrs);
  const DType narrow = call.inputs[0].dtype;
  const DType wide = widen(narrow);
  const TensorType y{narrow, {b, kv, s, g, e}};
  std::vector<TensorType> inputs = {
      {narrow, {b, kv, s, g, d}}, {narrow, {b, kv, t, d}}, {narrow, {b, kv, t, e}}};
  std::vector<TensorType> outputs = {y, {wide, {b, kv * g, s}}};
  if (call.kind == kBlockwiseAttentionGradCall) {
    outputs = {inputs[0], {wide, inputs[1].shape}, {wide, inputs[2].shape}};
    inputs.push_back(y);
    if (spec.bias_gradient)
      outputs.push_back({wide, call.inputs[spec.slot(AttentionInput::kBias, required)].shape});
  }
  const auto is_dense = [](const View& view, const TensorType& type) {
    return view.dtype == type.dtype && view.shape == type.shape && fuse::is_contiguous(view);
  };
  return std::equal(call.inputs.begin(), call.inputs.begin() + required, inputs.begin(),
                    is_dense) &&
         std::ranges::equal(call.outputs, outputs, is_dense) &&
         has_optional_attention_inputs(call, required, {b, kv * g, s, t});
}

int64_t blockwise_flops(const Call& call) {
  const auto [b, kv, g, s, t, d, e] = BlockwiseSizes::of_call(call);
  return attention_flops(AttentionSpec::from(call.attrs), {b, s, kv * g, d}, {b, t, kv, e}) *
         (call.kind == kBlockwiseAttentionCall ? 1 : 2);
}

double blockwise_seconds(const Call& call, const KernelTimes& times) {
  const BlockwiseWork work = work_of_blockwise_call(call);
  double seconds = times.loops(work.bytes, work.operations);
  for (const MatmulShape& shape : work.matmuls)
    seconds += times.matmul(shape, size_of(call.inputs[0].dtype));
  return seconds;
}

}  // namespace

BlockwiseSizes BlockwiseSizes::of_heads(const Shape& q, const Shape& v) {
  return {q[0], v[2], q[2] / v[2], q[1], v[1], q[3], v[3]};
}

BlockwiseSizes BlockwiseSizes::of_call(const Call& call) {
  const Shape& q = call.inputs[0].shape;
  const Shape& v = call.inputs[2].shape;
  return {q[0], q[1], q[3], q[2], v[2], q[4], v[3]};
}

AttentionBlocks::AttentionBlocks(const AttentionSpec& spec, const BlockwiseSizes& sizes) {
  const int64_t budget =
      std::clamp(sizes.batch * sizes.key_heads * sizes.group * sizes.queries * sizes.size / 2,
                 kLeastBlockScores, kMostBlockScores);
  // Without a band there is nothing to skip, so a block may as well have more queries.
  const int64_t affordable = budget / (sizes.group * sizes.keys) / kBlockQueries * kBlockQueries;
  const int64_t height = std::min(
      sizes.queries, spec.has_band() ? kBlockQueries : std::max(kBlockQueries, affordable));
  int64_t widest = 1;
  for (int64_t begin = 0; begin < sizes.queries; begin += height) {
    const int64_t end = std::min(begin + height, sizes.queries);
    // A block that sees nothing still meets a key, so that it writes its zeros like any other.
    const int64_t first = std::min(spec.first_key(begin, sizes.keys), sizes.keys - 1);
    rows.push_back({{begin, end},
                    {first / kKeyAlignment * kKeyAlignment,
                     std::max(spec.end_key(end - 1, sizes.keys), first + 1)}});
    widest = std::max(widest, rows.back().keys.size());
  }
  const int64_t step = next_multiple((widest + kBlockWidths - 1) / kBlockWidths, kKeyAlignment);
  for (auto& [queries, keys] : rows) {
    keys.end = std::min(keys.begin + next_multiple(keys.size(), step), sizes.keys);
    most_scores = std::max(most_scores, queries.size() * sizes.group * pitch(keys.size()));
  }
  key_heads = largest_divisor_within(sizes.key_heads, budget / most_scores);
  most_scores *= key_heads;
  if (key_heads == sizes.key_heads)
    samples = largest_divisor_within(sizes.batch, budget / most_scores);
  most_scores *= samples;
}

BlockwiseWork blockwise_work(const AttentionSpec& spec, const BlockwiseSizes& sizes, DType dtype,
                             bool is_gradient) {
  const AttentionBlocks blocks(spec, sizes);
  const auto real = [](int64_t number) { return static_cast<double>(number); };
  double area = 0;
  for (const auto& [queries, keys] : blocks.rows) area += real(queries.size() * keys.size());
  const double count = real(sizes.batch * sizes.key_heads * std::ssize(blocks.rows));
  const double height = real(sizes.group * sizes.queries) / real(std::ssize(blocks.rows));
  const double keys = area / real(sizes.queries);
  const double d = real(sizes.size);
  const double e = real(sizes.value_size);

  BlockwiseWork work;
  work.matmuls = {{count, height, keys, d}, {count, height, e, keys}};
  if (is_gradient) {
    work.matmuls = {work.matmuls[0],
                    {count, height, keys, e},
                    {count, height, d, keys},
                    {count, keys, d, height},
                    {count, keys, e, height}};
  }
  // A pass has one or two pairs of matrices: one that a matmul writes, and one that a matmul reads.
  const int64_t pairs = is_gradient ? 2 : 1;
  const int64_t wide = size_of(widen(dtype));
  const int64_t for_bias = spec.bias_gradient ? 1 : 0;
  work.workspace_bytes = (pairs + for_bias) * loop_buffer_bytes(blocks.most_scores * wide) +
                         pairs * loop_buffer_bytes(blocks.most_scores * size_of(dtype));
  const int64_t per_token = sizes.batch * sizes.key_heads * (sizes.size + sizes.value_size);
  work.temporary_bytes = work.workspace_bytes +
                         per_token * (sizes.queries * sizes.group + sizes.keys) * size_of(dtype) +
                         (is_gradient ? per_token * sizes.keys * wide : 0);
  const double scores = count * height * keys;
  // The generated kernel reads one of each pair and writes the other. A matmul's own time counts
  // its side, but as if its result were narrow, so each pair comes to twice a wide element.
  work.bytes = 2 * scores * real((pairs + for_bias) * wide);
  // These are rough counts of the arithmetic for each score.
  constexpr double kSoftmaxOperations = 24;
  constexpr double kDropoutOperations = 24;
  work.operations =
      scores * (kSoftmaxOperations * real(pairs) + (spec.dropout_p > 0 ? kDropoutOperations : 0));
  work.launches = sizes.batch / blocks.samples * (sizes.key_heads / blocks.key_heads) *
                      std::ssize(blocks.rows) * (std::ssize(work.matmuls) + 1 + for_bias) +
                  (is_gradient ? 2 + for_bias : 0);
  return work;
}

std::vector<View> emit_blockwise_attention(Call call, fuse::Emitter& emitter) {
  const bool is_gradient = call.kind == kAttentionGradCall;
  const int64_t key_heads = call.inputs[1].shape[2];
  const DType wide = widen(call.inputs[0].dtype);
  const DType narrow = emitter.target().libraries_take_halves ? call.inputs[0].dtype : wide;
  const auto reordered = [&](const View& heads, bool has_groups) {
    const View grouped = by_key_head(heads, key_heads);
    return has_groups ? grouped : fuse::pick(grouped, {0, 1, 2, 4});
  };
  fit_optional_attention_inputs(call, emitter);
  // The gradient computes its own softmax, so it needs neither y nor lse.
  if (is_gradient) call.inputs.erase(call.inputs.begin() + 3, call.inputs.begin() + 5);
  call.kind = is_gradient ? kBlockwiseAttentionGradCall : kBlockwiseAttentionCall;
  if (emitter.target().quick_math) call.attrs["quick_math"] = true;
  for (int slot = 0; slot < required_blockwise_inputs(call); ++slot) {
    const View heads = reordered(call.inputs[slot], slot == 0 || slot == 3);
    call.inputs[slot] = emitter.dense(heads, narrow, heads.shape);
  }
  const std::vector<View> wanted = call.outputs;
  std::vector<View> places = wanted;
  for (size_t k = 0; k < (is_gradient ? 3 : 1); ++k) places[k] = reordered(wanted[k], k == 0);
  for (size_t k = 0; k < places.size(); ++k) {
    const DType dtype = k == 0 ? narrow : wide;
    const bool fits = places[k].dtype == dtype && fuse::is_contiguous(places[k]);
    call.outputs[k] = fits ? emitter.dense(places[k], dtype, places[k].shape)
                           : emitter.temporary(dtype, places[k].shape);
  }
  emitter.emit(call);
  for (size_t k = 0; k < places.size(); ++k) {
    if (call.outputs[k].buffer != places[k].buffer) emitter.copy(call.outputs[k], places[k]);
  }
  return wanted;
}

LibraryCallEntry blockwise_attention_call() {
  return {
      .kind = kBlockwiseAttentionCall,
      .workspace_bytes = [](const Call& call,
                            const Target&) { return work_of_blockwise_call(call).workspace_bytes; },
      .loop = loop_over_attention_blocks,
      .loop_launches = [](const Call& call) { return work_of_blockwise_call(call).launches; },
      .has_operands = has_blockwise_operands,
      .has_types =
          [](const Call& call, const Target& target) {
            const DType dtype = call.inputs[0].dtype;
            return is_wide_float(dtype) || (is_half(dtype) && target.libraries_take_halves);
          },
      .matrix_flops = blockwise_flops,
      .seconds = blockwise_seconds,
  };
}

LibraryCallEntry blockwise_attention_grad_call() {
  LibraryCallEntry entry = blockwise_attention_call();
  entry.kind = kBlockwiseAttentionGradCall;
  return entry;
}

}  // namespace shardwright::internal
