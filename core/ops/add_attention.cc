// Adds the one attention op to a graph, with the simplest description of what its queries see.
#include <utility>

#include "core/ops/attention_parts.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// Drops the edges of the band that hide nothing, so that equal bands have equal attributes.
void simplify_band(AttentionSpec& spec, int64_t queries, int64_t keys) {
  spec.causal |= spec.window_right == 0;
  if (spec.first_key(queries - 1, keys) == 0) spec.window_left = AttentionSpec::kNoWindow;
  const bool sees_last_key = spec.end_key(0, keys) == keys;
  if (spec.causal || sees_last_key) spec.window_right = AttentionSpec::kNoWindow;
  if (sees_last_key) spec.causal = false;
  if (!spec.has_band()) spec.query_offset = spec.key_offset = 0;
}

// Gives a mask or a bias four dimensions.
void pad_to_scores(Tensor& x) {
  if (!x || x.ndim() >= 4) return;
  Shape shape = x.shape();
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  x = x.reshape(shape);
}

void broadcast_to_keys(Tensor& x, int64_t keys) {
  if (!x || x.shape().back() != 1 || keys == 1) return;
  Shape shape = x.shape();
  shape.back() = keys;
  x = ops::broadcast_to(x, shape);
}

// Leaves a shape that does not broadcast as it is, for the op to refuse.
void broadcast_to_tokens(Tensor& x, int64_t batch, int64_t tokens) {
  if (!x || x.shape() == Shape{batch, tokens}) return;
  if (x.shape() == Shape{tokens} || x.shape() == Shape{1, tokens})
    x = ops::broadcast_to(x, Shape{batch, tokens});
}

// A mask that varies only by sample and key, or by sample and query, needs no matrix.
void replace_thin_mask(AttentionTensors& x, int64_t batch, int64_t queries, int64_t keys) {
  using enum AttentionInput;
  if (!x[kMask] || x[kMask].dtype() != DType::kBool) return;
  const Shape shape = x[kMask].shape();
  const int64_t samples = shape[0] == 1 ? 1 : batch;
  if (shape == Shape{samples, 1, 1, keys}) {
    Tensor seen = std::exchange(x[kMask], {}).reshape({samples, keys});
    broadcast_to_tokens(seen, batch, keys);
    x[kKeyMask] = x[kKeyMask] ? ops::logical_and(x[kKeyMask], seen) : seen;
  } else if (shape == Shape{samples, 1, queries, 1}) {
    Tensor sees = std::exchange(x[kMask], {}).reshape({samples, queries});
    broadcast_to_tokens(sees, batch, queries);
    const Tensor starts = x[kStarts] ? x[kStarts] : scalar(sees, int64_t{0}, DType::kInt64);
    x[kStarts] = ops::where(sees, converted(starts, DType::kInt64), keys);
  }
}

}  // namespace

AttentionTensors AttentionTensors::from(const std::vector<Tensor>& inputs,
                                        const AttentionSpec& spec, int required) {
  AttentionTensors tensors{inputs[0], inputs[1], inputs[2]};
  for (int kind = 0; kind < kAttentionInputKinds; ++kind) {
    const int slot = spec.slot(static_cast<AttentionInput>(kind), required);
    if (slot >= 0) tensors.optional[kind] = inputs[slot];
  }
  return tensors;
}

Tensor attention_rows(const Tensor& beside, const Shape& shape) {
  return apply(TensorAccess::ir(beside),
               {.op = &builtin_op("RowNumbers"), .attrs = {{"shape", shape}}})[0];
}

Tensors add_attention(AttentionTensors tensors, AttentionSpec spec) {
  using enum AttentionInput;
  const std::shared_ptr<Ir> ir = TensorAccess::ir(tensors.q);
  const Shape q = tensors.q.shape();
  const Shape k = tensors.k.shape();
  check_attention_heads(ir->types(values_of({tensors.q, tensors.k, tensors.v})));
  check_attention_settings(spec);
  simplify_band(spec, q[1], k[1]);
  for (const auto input : {kStarts, kQueryDocuments})
    broadcast_to_tokens(tensors[input], q[0], q[1]);
  for (const auto input : {kKeyDocuments, kKeyMask})
    broadcast_to_tokens(tensors[input], q[0], k[1]);
  for (const auto input : {kMask, kBias}) pad_to_scores(tensors[input]);
  replace_thin_mask(tensors, q[0], q[1], k[1]);
  for (const auto input : {kMask, kBias}) broadcast_to_keys(tensors[input], k[1]);
  if (spec.dropout_p == 0) {
    tensors[kDropoutRows] = tensors[kDropoutSeed] = Tensor();
  } else {
    if (!tensors[kDropoutRows])
      tensors[kDropoutRows] = attention_rows(tensors.q, {q[0], q[2], q[1]});
    if (!tensors[kDropoutSeed]) tensors[kDropoutSeed] = apply("RandomSeed", {step_of(ir)});
  }

  Tensors inputs = {tensors.q, tensors.k, tensors.v};
  for (int kind = 0; kind < kAttentionInputKinds; ++kind) {
    spec.set(static_cast<AttentionInput>(kind), static_cast<bool>(tensors.optional[kind]));
    if (tensors.optional[kind]) inputs.push_back(tensors.optional[kind]);
  }
  return apply(
      ir,
      {.op = &builtin_op("FlashAttention"), .attrs = spec.attrs(), .inputs = values_of(inputs)});
}

}  // namespace shardwright::internal
