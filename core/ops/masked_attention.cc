// Attention with a mask or dropout, whose memory is quadratic in the sequence.
#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "core/op/rule.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

double dropout_of(const Attrs& attrs) {
  return attr<bool>(attrs, "training") ? attr<double>(attrs, "dropout_p") : 0;
}

bool can_fuse(const Tensors& x, const Attrs& attrs, size_t seq_dim) {
  const Shape q = x[0].shape();
  const Shape k = x[1].shape();
  return x.size() == 3 && dropout_of(attrs) == 0 && q.size() == 4 && k.size() == 4 &&
         x[2].shape() == k && q[0] == k[0] && q[3 - seq_dim] >= k[3 - seq_dim] &&
         x[0].dtype() == x[1].dtype() && x[0].dtype() == x[2].dtype() &&
         (!attr<bool>(attrs, "causal") || q[seq_dim] == k[seq_dim]);
}

Tensor fused(const Tensors& x, const Attrs& attrs) {
  return ops::attention(x[0], x[1], x[2], attr<bool>(attrs, "causal"),
                        attr<double>(attrs, "scale"));
}

// Each key head serves a run of query heads.
Tensor for_each_head(const Tensor& keys, const Tensor& q) {
  if (q.ndim() < 3 || keys.ndim() < 3) return keys;
  const int64_t heads = q.shape()[q.ndim() - 3];
  const int64_t own = keys.shape()[keys.ndim() - 3];
  if (own <= 1 || own >= heads || heads % own != 0) return keys;
  return ops::repeat_interleave(keys, heads / own, -3);
}

// Without grouped-query attention, heads are matched by broadcasting alone.
void require_ungrouped(const Tensor& keys, const Tensor& q) {
  if (q.ndim() < 3 || keys.ndim() < 3) return;
  const int64_t heads = q.shape()[q.ndim() - 3];
  const int64_t own = keys.shape()[keys.ndim() - 3];
  if (own <= 1 || own >= heads) return;
  throw ValueError(fmt::format(
      "enable_gqa is false, but {} query heads would share {} key or value heads", heads, own));
}

Tensor masked(const Tensor& scores, const Tensor& mask) {
  if (is_integer(mask.dtype())) {
    throw TypeError(
        "the mask must be bool, true where a key is seen, or floats to add to the scores");
  }
  if (broadcast_shape({mask.shape(), scores.shape()}) != scores.shape()) {
    throw ValueError(fmt::format("the mask has shape {}, but must broadcast to the scores', {}",
                                 to_string(mask.shape()), to_string(scores.shape())));
  }
  return is_float(mask.dtype()) ? scores + mask : ops::where(mask, scores, kHidden);
}

// On [..., heads, seq, size].
Tensor unfused(const Tensors& x, const Attrs& attrs) {
  const Tensor& q = x[0];
  require_float("q", q.dtype());
  if (q.ndim() < 2 || x[1].ndim() < 2 || x[2].ndim() < 2) {
    throw ValueError("q, k and v must each be [..., seq, size]");
  }
  const auto scale = attr<double>(attrs, "scale");
  Tensor scores = ops::MatMul(false, true)(q, for_each_head(x[1], q)) *
                  (scale != 0 ? scale : 1 / std::sqrt(static_cast<double>(q.shape().back())));
  if (attr<bool>(attrs, "causal")) {
    const Tensor queries = ops::expand_dims(iota(q, q.shape()[q.ndim() - 2]), 1);
    scores = ops::where(iota(q, scores.shape().back()) <= queries, scores, kHidden);
  }
  Tensor weights;
  if (x.size() == 3) {
    weights = ops::softmax(scores);
  } else {
    scores = masked(scores, x[3]);
    const Tensor blind = ops::equal(scores.max({-1}, true), kHidden);
    weights = ops::where(blind, 0, ops::softmax(ops::where(blind, 0, scores)));
  }
  if (dropout_of(attrs) != 0) weights = ops::dropout(weights, dropout_of(attrs));
  return ops::matmul(converted(weights, q.dtype()), for_each_head(x[2], q));
}

Tensors heads_and_seq_swapped(Tensors x) {
  for (size_t i = 0; i < 3; ++i) x[i] = ops::swapaxes(x[i], 1, 2);
  return x;
}

Tensor masked_attention(const Tensors& x, const Attrs& attrs) {
  if (can_fuse(x, attrs, 1)) return fused(x, attrs);
  if (x[0].ndim() != 4 || x[1].ndim() != 4 || x[2].ndim() != 4) {
    throw ValueError(
        "q must be [batch, seq, heads, size], and k and v [batch, keys, kv_heads, size]");
  }
  return ops::swapaxes(unfused(heads_and_seq_swapped(x), attrs), 1, 2);
}

// A query head is (key head, group), as in Attention. A size that broadcasts is its own index.
Rule masked_attention_rule(const Types& inputs, const Types& outputs) {
  const Shape& y = outputs[0].shape;
  const Shape& k = inputs[1].shape;
  Rule rule;
  const std::vector<int> batch = {rule.add(y[0])};
  const std::vector<int> seq = {rule.add(y[1])};
  const std::vector<int> key_head = {rule.add(k[2])};
  std::vector<int> head = key_head;
  if (y[2] > k[2]) head.push_back(rule.add(y[2] / k[2]));
  const std::vector<int> keys = {rule.add(k[1])};
  const std::vector<int> size = {rule.add(k[3])};
  const std::vector<int> width = {rule.add(y[3])};
  const std::vector<Rule::Dims> full = {{batch, seq, head, size},
                                        {batch, keys, key_head, size},
                                        {batch, keys, key_head, width},
                                        {batch, head, seq, keys}};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape& shape = inputs[i].shape;
    Rule::Dims& dims = rule.inputs.emplace_back(full[i].end() - std::ssize(shape), full[i].end());
    for (size_t d = 0; d < shape.size(); ++d) {
      int64_t extent = 1;
      for (int index : dims[d]) extent *= rule.indices[index].extent;
      if (extent != shape[d]) dims[d] = {rule.add(shape[d], false)};
    }
  }
  rule.outputs = {{batch, seq, head, width}};
  return rule;
}

}  // namespace

void declare_masked_attention(OpList& op) {
  const auto declare = [&](const char* name, const char* doc, const char* settings) -> Op& {
    return op(name)
        .inputs({"q", "k", "v", "mask?"})
        .doc(doc)
        .settings(settings)
        .attr("scale", 0.0)
        .attr("training", true)
        .traits(kMatrix | kRandom);
  };
  declare("MaskedAttention",
          "Attention with a mask or dropout, whose memory is quadratic in the sequence. The mask "
          "broadcasts to [batch, heads, seq, keys]. It is true where a key is seen, or is added to "
          "the scores. A query that sees no key gives zeros.",
          "bool causal=False, float scale=None, float dropout_p=0.0")
      .function("attention")
      .fuses_as("Attention")
      .composite(masked_attention)
      .rule(masked_attention_rule);
  declare(
      "ScaledDotProductAttention", "MaskedAttention on [..., heads, seq, size], as in PyTorch.",
      "float dropout_p=0.0, bool is_causal:causal=False, float scale=None, bool enable_gqa=True")
      .function("scaled_dot_product_attention")
      .composite([](const Tensors& x, const Attrs& attrs) {
        if (!attr<bool>(attrs, "enable_gqa")) {
          require_ungrouped(x[1], x[0]);
          require_ungrouped(x[2], x[0]);
        }
        if (!can_fuse(x, attrs, 2)) return unfused(x, attrs);
        return ops::swapaxes(fused(heads_and_seq_swapped(x), attrs), 1, 2);
      });
}

}  // namespace shardwright::internal
