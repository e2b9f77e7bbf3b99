// The one attention op and its gradient: their types and sharding rules. core/ops/attention_spec.h
// says what they compute.
#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "core/base/random.h"
#include "core/op/rule.h"
#include "core/ops/attention_parts.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

void check_optional_attention_inputs(const Types& inputs, const AttentionSpec& spec) {
  using enum AttentionInput;
  const bool drops = spec.dropout_p > 0;
  if (std::ssize(inputs) != kAttentionOperands + spec.optional_inputs() ||
      spec.has(kQueryDocuments) != spec.has(kKeyDocuments) || spec.has(kDropoutRows) != drops ||
      spec.has(kDropoutSeed) != drops || spec.bias_gradient) {
    throw ValueError("its inputs are not those that its attributes describe");
  }
  const Shape& q = inputs[0].shape;
  const int64_t keys = inputs[1].shape[1];
  const auto given = [&](AttentionInput input) {
    return spec.has(input) ? &inputs[spec.slot(input, kAttentionOperands)] : nullptr;
  };
  const auto require_bool = [](std::string_view name, DType dtype) {
    if (dtype == DType::kBool) return;
    throw TypeError(fmt::format("{} must be bool, not {}", name, to_string(dtype)));
  };
  for (const auto& [input, name] : {std::pair(kStarts, "starts"), {kQueryDocuments, "documents"}}) {
    if (given(input) == nullptr) continue;
    require_integer(name, given(input)->dtype);
    require_attention_shape(name, given(input)->shape, "[batch, seq]", {q[0], q[1]});
  }
  if (const TensorType* documents = given(kKeyDocuments)) {
    require_integer("key_documents", documents->dtype);
    require_attention_shape("key_documents", documents->shape, "[batch, keys]", {q[0], keys});
  }
  if (const TensorType* key_mask = given(kKeyMask)) {
    require_bool("key_mask", key_mask->dtype);
    require_attention_shape("key_mask", key_mask->shape, "[batch, keys]", {q[0], keys});
  }
  if (const TensorType* mask = given(kMask)) {
    require_bool("mask", mask->dtype);
    require_fits_scores("mask", mask->shape, {q[0], q[2], q[1], keys});
  }
  if (const TensorType* bias = given(kBias)) {
    require_float("bias", bias->dtype);
    require_fits_scores("bias", bias->shape, {q[0], q[2], q[1], keys});
  }
  if (const TensorType* sinks = given(kSinks)) {
    require_float("sinks", sinks->dtype);
    require_attention_shape("sinks", sinks->shape, "[heads]", {q[2]});
  }
}

Types attention_types(const Types& inputs, const Attrs& attrs) {
  const AttentionSpec spec = AttentionSpec::from(attrs);
  check_attention_heads(inputs);
  check_attention_settings(spec);
  check_optional_attention_inputs(inputs, spec);
  const auto& [dtype, q] = inputs[0];
  return {{dtype, {q[0], q[1], q[2], inputs[2].shape[3]}}, {widen(dtype), {q[0], q[2], q[1]}}};
}

Types attention_grad_types(const Types& inputs, const Attrs& attrs) {
  const AttentionSpec spec = AttentionSpec::from(attrs);
  Types types = {inputs[0], inputs[1], inputs[2]};
  if (spec.bias_gradient) {
    types.push_back({widen(inputs[0].dtype),
                     inputs[spec.slot(AttentionInput::kBias, kAttentionGradOperands)].shape});
  }
  return types;
}

Rule attention_grad_rule(const Types& inputs, const Attrs& attrs) {
  const AttentionSpec spec = AttentionSpec::from(attrs);
  Rule rule = attention_rule(inputs, spec, kAttentionGradOperands);
  rule.inputs.insert(rule.inputs.begin() + kAttentionOperands,
                     {rule.outputs[0], rule.outputs[1], rule.outputs[0]});
  rule.outputs.assign(rule.inputs.begin(), rule.inputs.begin() + kAttentionOperands);
  if (spec.bias_gradient)
    rule.outputs.push_back(rule.inputs[spec.slot(AttentionInput::kBias, kAttentionGradOperands)]);
  return rule;
}

// A sink is a key whose value is zero, so its score's gradient is minus its weight times dy . y.
Tensor sinks_gradient(const Tensor& sinks, const Backward& b) {
  const Tensor& lse = b.outputs[1];
  const DType wide = lse.dtype();
  const Tensor dots = (converted(b.dy(), wide) * converted(b.y(), wide)).sum({3});
  const Tensor weights = ops::where(ops::equal(lse, -std::numeric_limits<double>::infinity()), 0,
                                    ops::exp(ops::expand_dims(converted(sinks, wide), 1) - lse));
  return -(weights * ops::swapaxes(dots, 1, 2)).sum({0, 2});
}

Tensors attention_gradient(const Backward& b) {
  AttentionSpec spec = AttentionSpec::from(b.attrs);
  const int bias = spec.slot(AttentionInput::kBias, kAttentionOperands);
  const int sinks = spec.slot(AttentionInput::kSinks, kAttentionOperands);
  spec.bias_gradient = bias >= 0 && b.needed[bias];
  Tensors inputs = b.inputs;
  inputs.insert(inputs.begin() + kAttentionOperands, {b.outputs[0], b.outputs[1], b.dy()});
  const Tensors made = apply(TensorAccess::ir(b.x()), {.op = &builtin_op("FlashAttentionGrad"),
                                                       .attrs = spec.attrs(),
                                                       .inputs = values_of(inputs)});
  Tensors grads(made.begin(), made.begin() + kAttentionOperands);
  grads.resize(b.inputs.size());
  if (spec.bias_gradient) grads[bias] = made.back();
  if (sinks >= 0 && b.needed[sinks]) grads[sinks] = sinks_gradient(b.inputs[sinks], b);
  return grads;
}

// These give attention's dropout the bits of the Dropout op, whichever rows a shard has.
void declare_attention_dropout(OpList& op) {
  op("RowNumbers").traits(kFree).body([](Body& body) {
    const auto& shape = body.get<Shape>("shape");
    const Exprs at = body.indices(shape);
    Expr number = body.integer(0);
    for (size_t d = 0; d < at.size(); ++d)
      number = number * body.integer(shape[d]) + body.position(at[d]);
    body.store(at, number, DType::kInt64);
  });
  op("RandomSeed").inputs({"step"}).traits(kRandom).body([](Body& body) {
    const Expr i = body.index(2);
    body.store({i}, select(i < body.integer(1), body.key(), body.load(0, {})), DType::kInt64);
  });
  op("DroppedWeights").inputs({"rows", "seed"}).body([](Body& body) {
    const auto keys = body.get<int64_t>("keys");
    Exprs at = body.indices(body.shape(0));
    const Expr row = body.load(0, at);
    at.push_back(body.index(keys));
    const Expr element = row * body.integer(keys) + at.back();
    body.store(at, is_weight_dropped(body, 1, element, body.get<double>("dropout_p")),
               DType::kBool);
  });
}

}  // namespace

void require_attention_shape(std::string_view name, const Shape& shape, std::string_view dims,
                             const Shape& wanted) {
  if (shape == wanted) return;
  throw ValueError(fmt::format("{} has shape {}, but must be {}, {}", name, to_string(shape), dims,
                               to_string(wanted)));
}

void require_fits_scores(std::string_view name, const Shape& shape, const Shape& scores) {
  const auto fits = [](int64_t own, int64_t whole) { return own == whole || own == 1; };
  if (std::ranges::equal(shape, scores, fits)) return;
  throw ValueError(fmt::format("the {} has shape {}, but must broadcast to the scores', {}", name,
                               to_string(shape), to_string(scores)));
}

void require_aligned_keys(const Types& inputs, const Attrs& attrs) {
  const int64_t queries = inputs[0].shape[1];
  const int64_t keys = inputs[1].shape[1];
  if (!attr<bool>(attrs, "causal") || queries == keys) return;
  throw ValueError(
      fmt::format("causal attention needs as many keys as queries, not {} and {}", keys, queries));
}

// A query head is (key head, group). Sharding the group or the queries leaves the gradients of k
// and v partial. The keys are never sharded, and nor are the queries of a band, which is placed by
// their numbers within the shard.
Rule attention_rule(const Types& inputs, const AttentionSpec& spec, int required) {
  const Shape& q = inputs[0].shape;
  const Shape& k = inputs[1].shape;
  Rule rule;
  const std::vector<int> batch = {rule.add(q[0])};
  const std::vector<int> key_head = {rule.add(k[2])};
  std::vector<int> head = key_head;
  if (q[2] != k[2] && k[2] > 0) head.push_back(rule.add(q[2] / k[2]));
  // Without a mask, the heads are always the better choice, as in DeepSpeed Ulysses.
  const bool shards_queries = spec.inputs != 0 && !spec.has_band();
  const std::vector<int> seq = {rule.add(q[1], shards_queries)};
  const std::vector<int> size = {rule.add(q[3], false)};
  const std::vector<int> keys = {rule.add(k[1], false)};
  const std::vector<int> width = {rule.add(inputs[2].shape[3], false)};
  rule.inputs = {
      {batch, seq, head, size}, {batch, keys, key_head, size}, {batch, keys, key_head, width}};
  rule.outputs = {{batch, seq, head, width}, {batch, head, seq}};

  for (int kind = 0; kind < kAttentionInputKinds; ++kind) {
    const auto input = static_cast<AttentionInput>(kind);
    if (!spec.has(input)) continue;
    const Shape& shape = inputs[spec.slot(input, required)].shape;
    rule.inputs.push_back(dims_of_attention_input(input, shape, {batch, head, seq, keys}, rule));
  }
  return rule;
}

void check_attention_heads(const Types& inputs) {
  const Shape& q = inputs[0].shape;
  const Shape& k = inputs[1].shape;
  const Shape& v = inputs[2].shape;
  require_float("q", inputs[0].dtype);
  if (inputs[1].dtype != inputs[0].dtype || inputs[2].dtype != inputs[0].dtype) {
    throw TypeError("q, k and v must have one type");
  }
  if (q.size() != 4 || k.size() != 4 || v.size() != 4 || v != Shape{k[0], k[1], k[2], v[3]} ||
      q[0] != k[0] || q[3] != k[3] || (q[2] > 0 && (k[2] == 0 || q[2] % k[2] != 0))) {
    throw ValueError(fmt::format(
        "q, k and v have shapes {}, {} and {}. q must be [batch, seq, heads, size], and k and v "
        "[batch, keys, kv_heads, size], where kv_heads divides heads. v may have its own size.",
        to_string(q), to_string(k), to_string(v)));
  }
}

void check_attention_settings(const AttentionSpec& spec) {
  if (!(spec.dropout_p >= 0 && spec.dropout_p <= 1))
    throw ValueError(fmt::format("dropout_p must be from 0 to 1, not {}", spec.dropout_p));
  if (!(spec.softcap >= 0) || std::isinf(spec.softcap))
    throw ValueError(fmt::format("softcap must be finite and at least 0, not {}", spec.softcap));
  // Sums of a few positions then cannot overflow.
  constexpr int64_t kMostPositions = int64_t{1} << 60;
  for (const auto& [name, value, least] :
       {std::tuple("window_left", spec.window_left, AttentionSpec::kNoWindow),
        {"window_right", spec.window_right, AttentionSpec::kNoWindow},
        {"query_offset", spec.query_offset, -kMostPositions},
        {"key_offset", spec.key_offset, -kMostPositions}}) {
    if (value >= least && value <= kMostPositions) continue;
    throw ValueError(fmt::format("{} must be from {} to 2**60, not {}", name,
                                 least == -kMostPositions ? "-2**60" : "0", value));
  }
}

Rule::Dims dims_of_attention_input(AttentionInput input, const Shape& shape,
                                   const Rule::Dims& scores, Rule& rule) {
  using enum AttentionInput;
  // Only a mask may come with a batch of other than one dimension.
  Rule::Dims dims = scores;
  if (input == kStarts || input == kQueryDocuments) dims = {scores[0], scores[2]};
  if (input == kKeyDocuments || input == kKeyMask) dims = {scores[0], scores[3]};
  if (input == kSinks) dims = {scores[1]};
  if (input == kDropoutRows) dims.pop_back();
  if (input == kDropoutSeed) return {{rule.add(shape[0], false)}};
  return broadcast_dims(dims, shape, rule);
}

Rule::Dims broadcast_dims(const Rule::Dims& whole, const Shape& shape, Rule& rule) {
  Rule::Dims dims(whole.end() - std::ssize(shape), whole.end());
  for (size_t d = 0; d < shape.size(); ++d) {
    int64_t extent = 1;
    for (int index : dims[d]) extent *= rule.indices[index].extent;
    if (extent != shape[d]) dims[d] = {rule.add(shape[d], false)};
  }
  return dims;
}

Expr is_weight_dropped(Body& body, int seed, Expr element, double p) {
  const Expr key = body.load(seed, {body.integer(0)});
  const Expr step = body.load(seed, {body.integer(1)});
  const Expr word = body.add(
      {.code = Code::kRandomWord, .type = DType::kUInt32, .args = {key.id, step.id, element.id}});
  return word < body.integer(dropout_threshold(p), DType::kUInt32);
}

void declare_attention(OpList& op) {
  // The second output is each row's log-sum-exp.
  const auto declare = [&](const char* name, const auto& types) -> Op& {
    Op& made = op(name)
                   .attr("scale", 0.0)
                   .traits(kMatrix | kFusedAttention)
                   .calls("attention")
                   .completes([](const Types& inputs, Attrs& attrs) {
                     if (attr<double>(attrs, "scale") != 0 || inputs[0].shape.empty()) return;
                     attrs["scale"] = 1 / std::sqrt(static_cast<double>(inputs[0].shape.back()));
                   })
                   .stated(types, nullptr)
                   .composite(pure_attention)
                   .saves(1)
                   .gradient(attention_gradient);
    made.node_rule_fn = [](const Types& inputs, const Attrs& attrs) {
      return attention_rule(inputs, AttentionSpec::from(attrs), kAttentionOperands);
    };
    return made;
  };
  declare("FlashAttention", attention_types).inputs({"q", "k", "v..."});
  // The plainest spelling is the op itself, under the name that users know.
  declare("Attention",
          [](const Types& inputs, const Attrs& attrs) {
            Types types = attention_types(inputs, attrs);
            require_aligned_keys(inputs, attrs);
            return types;
          })
      .inputs({"q", "k", "v"})
      .doc(
          "Flash attention: softmax(q k' * scale) v, in memory that is linear in the sequence. q "
          "is [batch, seq, heads, size], and k and v [batch, keys, kv_heads, size], where kv_heads "
          "divides heads. With no scale, or 0, it is 1 / sqrt(size). The batch and the heads can "
          "be sharded.")
      .settings("bool causal=False, float scale=None")
      .function("attention");

  op("FlashAttentionGrad")
      .inputs({"q", "k", "v", "y", "lse", "dy..."})
      .traits(kFusedAttentionGrad)
      .calls("attention_grad")
      .stated(attention_grad_types, nullptr)
      .composite(pure_attention_grad)
      .node_rule_fn = attention_grad_rule;

  declare_attention_dropout(op);
}

}  // namespace shardwright::internal
