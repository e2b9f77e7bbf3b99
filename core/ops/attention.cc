// Flash attention and rotary position embeddings (RoPE), on [batch, seq, heads, size].
#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "core/op/rule.h"
#include "core/ops/families.h"
#include "core/ops/structure.h"

namespace shardwright::internal {
namespace {

// The first keys that queries see, if they are given, are the last input.
template <typename Inputs>
bool has_starts(const Inputs& inputs) {
  return inputs.size() == 4 || inputs.size() == 7;
}

Types attention_types(const Types& inputs, const Attrs& attrs) {
  const Shape& q = inputs[0].shape;
  const Shape& k = inputs[1].shape;
  require_float("q", inputs[0].dtype);
  if (inputs[1].dtype != inputs[0].dtype || inputs[2].dtype != inputs[0].dtype) {
    throw TypeError("q, k and v must have one type");
  }
  if (q.size() != 4 || k.size() != 4 || inputs[2].shape != k || q[0] != k[0] || q[3] != k[3] ||
      (q[2] > 0 && (k[2] == 0 || q[2] % k[2] != 0))) {
    throw ValueError(fmt::format(
        "q, k and v have shapes {}, {} and {}. q must be [batch, seq, heads, size], and k and v "
        "[batch, keys, kv_heads, size], where kv_heads divides heads.",
        to_string(q), to_string(k), to_string(inputs[2].shape)));
  }
  if (attr<bool>(attrs, "causal") && q[1] != k[1]) {
    throw ValueError(
        fmt::format("causal attention needs as many keys as queries, not {} and {}", k[1], q[1]));
  }
  if (has_starts(inputs)) {
    require_integer("starts", inputs[3].dtype);
    if (inputs[3].shape != Shape{q[0], q[1]} || !attr<bool>(attrs, "causal")) {
      throw ValueError(fmt::format("starts has shape {}, but must be [batch, seq], {}, and causal",
                                   to_string(inputs[3].shape), to_string(Shape{q[0], q[1]})));
    }
  }
  return {inputs[0], {widen(inputs[0].dtype), {q[0], q[2], q[1]}}};
}

// A query head is (key head, group). Sharding the group leaves the gradients of k and v partial.
Rule attention_rule(const Types& inputs, const Types& /*outputs*/) {
  const Shape& q = inputs[0].shape;
  const Shape& k = inputs[1].shape;
  Rule rule;
  const int batch = rule.add(q[0]);
  const int key_head = rule.add(k[2]);
  std::vector<int> head = {key_head};
  if (q[2] != k[2] && k[2] > 0) head.push_back(rule.add(q[2] / k[2]));
  const int seq = rule.add(q[1], false);
  const int size = rule.add(q[3], false);
  const Rule::Dims queries = {{batch}, {seq}, head, {size}};
  const Rule::Dims keys = {{batch}, {rule.add(k[1], false)}, {key_head}, {size}};
  rule.inputs = {queries, keys, keys};
  if (has_starts(inputs)) rule.inputs.push_back({{batch}, {seq}});
  rule.outputs = {queries, {{batch}, head, {seq}}};
  return rule;
}

Rule attention_grad_rule(const Types& inputs, const Types& outputs) {
  Rule rule = attention_rule(inputs, outputs);
  rule.inputs.insert(rule.inputs.begin() + 3, {rule.outputs[0], rule.outputs[1], rule.outputs[0]});
  rule.outputs.assign(rule.inputs.begin(), rule.inputs.begin() + 3);
  return rule;
}

// The pure expansion's view of its operands. Letters: batch, key head, group, seq, keys (t), size.
struct Unfused {
  Unfused(const Tensors& x, const Attrs& attrs)
      : shape(x[0].shape()),
        key_heads(x[1].shape()[2]),
        group(key_heads == 0 ? 0 : shape[2] / key_heads),
        scale(attr<double>(attrs, "scale")),
        narrow(x[0].dtype()),
        wide(widen(narrow)),
        scores(general_matmul("bskgd,btkd->bkgst", grouped(x[0]), x[1], wide) * scale) {
    if (!attr<bool>(attrs, "causal")) return;
    const Tensor key = iota(x[0], shape[1], DType::kInt32);
    const Tensor query = key.reshape({shape[1], 1});
    Tensor seen = key <= query;
    if (has_starts(x)) {
      const Tensor starts = x.back().reshape({shape[0], 1, 1, shape[1], 1});
      seen = ops::logical_and(seen, ops::logical_or(starts <= key, query <= key));
    }
    scores = ops::where(seen, scores, -std::numeric_limits<double>::infinity());
  }

  Tensor grouped(const Tensor& x) const {
    return x.reshape({shape[0], shape[1], key_heads, group, shape[3]});
  }
  Shape row_shape() const { return {shape[0], key_heads, group, shape[1], 1}; }

  Shape shape;
  int64_t key_heads;
  int64_t group;
  double scale;
  DType narrow;
  DType wide;
  Tensor scores;
};

Tensors pure_attention(const Tensors& x, const Attrs& attrs) {
  const Unfused u(x, attrs);
  const Tensor top = u.scores.max({-1}, true);
  const Tensor weights = ops::exp(u.scores - top);
  const Tensor total = weights.sum({-1}, true);
  const Tensor mixed =
      general_matmul("bkgst,btkd->bskgd", converted(weights / total, u.narrow), x[2], u.narrow);
  return {mixed.reshape(u.shape),
          (top + ops::log(total)).reshape({u.shape[0], u.shape[2], u.shape[1]})};
}

Tensors pure_attention_grad(const Tensors& x, const Attrs& attrs) {
  const Unfused u(x, attrs);
  const Tensor dy = u.grouped(x[5]);
  const Tensor weights = ops::exp(u.scores - x[4].reshape(u.row_shape()));
  const Tensor by_weight = general_matmul("bskgd,btkd->bkgst", dy, x[2], u.wide);
  const Tensor by_score =
      converted(weights * (by_weight - (weights * by_weight).sum({-1}, true)) * u.scale, u.narrow);
  return {general_matmul("bkgst,btkd->bskgd", by_score, x[1], u.narrow).reshape(u.shape),
          general_matmul("bkgst,bskgd->btkd", by_score, u.grouped(x[0]), u.narrow),
          general_matmul("bkgst,bskgd->btkd", converted(weights, u.narrow), dy, u.narrow)};
}

// On [batch, seq, heads, 2, size / 2], where the other element of a pair is one subscript away.
void rope_body(Body& body) {
  const Exprs at = body.indices(body.shape(0));
  Exprs other = at;
  other[3] = body.integer(1) - at[3];
  const Exprs angle = {at[1], at[4]};
  const Expr straight = body.load(0, at);
  const Expr cos = body.load(1, angle);
  const Expr sign = (cast(at[3], cos.type()) * 2 + -1) * body.get<double>("direction");
  const Expr sin = body.load(2, angle) * sign;
  body.store(at, straight * cos + body.load(0, other) * sin, body.dtype(0));
}

Tensor apply_rope(const Tensor& x, const Tensor& cos, const Tensor& sin, double direction) {
  require_float("x", x.dtype());
  require_float("cos", cos.dtype());
  const Shape shape = x.shape();
  if (shape.size() != 4 || shape[3] % 2 != 0 || cos.shape() != Shape{shape[1], shape[3] / 2} ||
      sin.shape() != cos.shape()) {
    throw ValueError(
        fmt::format("x, cos and sin have shapes {}, {} and {}. x must be [batch, seq, heads, size] "
                    "with an even size, and the tables [seq, size / 2].",
                    to_string(shape), to_string(cos.shape()), to_string(sin.shape())));
  }
  const Tensor pairs = x.reshape({shape[0], shape[1], shape[2], 2, shape[3] / 2});
  return apply("Turn", {pairs, cos, sin}, {{"direction", direction}}).reshape(shape);
}

}  // namespace

void declare_attention(OpList& op) {
  // The second output is each row's log-sum-exp.
  const auto declare = [&](const char* name) -> Op& {
    return op(name)
        .attr("scale", 0.0)
        .traits(kMatrix | kFusedAttention)
        .calls("attention")
        .completes([](const Types& inputs, Attrs& attrs) {
          if (attr<double>(attrs, "scale") != 0 || inputs[0].shape.empty()) return;
          attrs["scale"] = 1 / std::sqrt(static_cast<double>(inputs[0].shape.back()));
        })
        .stated(attention_types, attention_rule)
        .composite(pure_attention)
        .saves(1)
        .gradient([](const Backward& b) {
          Tensors inputs = b.inputs;
          inputs.insert(inputs.begin() + 3, {b.outputs[0], b.outputs[1], b.dy()});
          return apply(
              TensorAccess::ir(b.x()),
              {.op = &builtin_op("AttentionGrad"), .attrs = b.attrs, .inputs = values_of(inputs)});
        });
  };
  declare("Attention")
      .inputs({"q", "k", "v"})
      .doc(
          "Flash attention: softmax(q k' * scale) v, in memory that is linear in the sequence. q "
          "is [batch, seq, heads, size], and k and v [batch, keys, kv_heads, size], where kv_heads "
          "divides heads. With no scale, or 0, it is 1 / sqrt(size). The batch and the heads can "
          "be sharded.")
      .settings("bool causal=False, float scale=None")
      .function("attention")
      .batches(Batching::kBatchInAll);
  declare("PackedAttention")
      .inputs({"q", "k", "v", "starts"})
      .doc(
          "Causal attention for packed documents or a sliding window. Query t of a sample sees "
          "itself, and the keys before it from starts[sample, t] on.")
      .settings("float scale=None")
      .function("packed_attention")
      .attr("causal", true);

  op("AttentionGrad")
      .inputs({"q", "k", "v", "y", "lse", "dy", "starts?"})
      .traits(kFusedAttentionGrad)
      .calls("attention_grad")
      .stated(
          [](const Types& x, const Attrs&) {
            return Types{x[0], x[1], x[2]};
          },
          attention_grad_rule)
      .composite(pure_attention_grad);

  op("Turn").inputs({"x", "cos", "sin"}).body(rope_body);

  op("Rotary")
      .inputs({"x", "cos", "sin"})
      .batches(Batching::kBatchInFirst)
      .doc(
          "RoPE: rotates elements j and j + size / 2 of each head of x[batch, seq, heads, size]. "
          "The tables are [seq, size / 2], and get no gradient.")
      .function("rotary")
      .composite(
          [](const Tensors& x, const Attrs&) { return Tensors{apply_rope(x[0], x[1], x[2], 1)}; })
      .gradient([](const Backward& b) {
        return Tensors{apply_rope(b.dy(), b.inputs[1], b.inputs[2], -1), Tensor(), Tensor()};
      });
}

}  // namespace shardwright::internal
