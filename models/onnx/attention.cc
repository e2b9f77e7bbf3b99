// Attention and rotary positions.
#include <cmath>
#include <limits>

#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// [batch, seq, heads * size] or [batch, heads, seq, size], as the latter.
Tensor by_heads(Use& n, size_t slot, const char* heads_name) {
  const auto heads = n.get<int64_t>(heads_name, 0);
  const Shape shape = n[slot].shape();
  if (shape.size() == 4) return n[slot];
  require(shape.size() == 3 && heads > 0,
          "its inputs must have four dimensions, or three and a number of heads");
  return ops::swapaxes(n[slot].reshape({shape[0], shape[1], heads, -1}), 1, 2);
}

Tensor like_input(const Tensor& y, const Tensor& input) {
  return input.ndim() == 4 ? y : ops::flatten(ops::swapaxes(y, 1, 2), 2);
}

// What the mask, the lengths, causality and the window add to the scores, or nothing.
Tensor bias_of(Use& n, const Tensor& q, int64_t keys, bool causal) {
  const int64_t queries = q.shape()[2];
  Tensor bias;
  const auto hide_unless = [&](const Tensor& seen) {
    bias = ops::where(seen, bias ? bias : n.graph.full({}, 0, q.dtype()), kHidden);
  };
  if (n.has(3)) {
    n[3].dtype() == DType::kBool ? hide_unless(n[3]) : void(bias = converted(n[3], q.dtype()));
    Shape widths(2 * axes_from(0, bias).size());
    widths.back() = keys - bias.shape().back();
    if (widths.back() > 0) bias = ops::pad(bias, widths, "constant", kHidden);
  }
  const Tensor key = iota(q, keys);
  Tensor query = ops::expand_dims(iota(q, queries), 1);
  if (n.has(4)) query = query + n[4].shape()[2];
  if (n.has(6)) {
    const Tensor lengths = along_axis(n[6], 0, q);
    hide_unless(key < lengths);
    if (!n.has(4)) query = query + lengths - queries;
  }
  if (causal) hide_unless(key <= query);
  if (const auto left = n.get<int64_t>("left_window_size", -1); left >= 0)
    hide_unless(query - key <= left);
  if (const auto right = n.get<int64_t>("right_window_size", -1); right >= 0)
    hide_unless(key - query <= right);
  return bias;
}

Tensors attention(Use& n) {
  n.ignore("softmax_precision");
  const Tensor q = by_heads(n, 0, "q_num_heads");
  Tensor k = by_heads(n, 1, "kv_num_heads");
  Tensor v = by_heads(n, 2, "kv_num_heads");
  if (n.has(4)) k = ops::concat({n[4], k}, 2);
  if (n.has(5)) v = ops::concat({n[5], v}, 2);
  const double scale = n.get("scale", 1 / std::sqrt(static_cast<double>(q.shape()[3])));
  const double cap = n.real("softcap");
  const int64_t shown =
      checked_count("qk_matmul_output_mode", n.integer("qk_matmul_output_mode"), 0, 3);
  const bool causal = n.flag("is_causal");
  const bool is_whole = cap >= 0 && std::isfinite(cap) && scale != 0 && !n.wants(3);
  const bool by_flag = is_whole && causal && !n.has(4) && !n.has(6);
  const Tensor bias = bias_of(n, q, k.shape()[2], causal && !by_flag);
  if (is_whole && cap > 0) {
    ops::AttentionOptions options;
    options.causal = by_flag;
    options.scale = scale;
    options.softcap = cap;
    options.bias = bias;
    const Tensor y = ops::attention(ops::swapaxes(q, 1, 2), ops::swapaxes(k, 1, 2),
                                    ops::swapaxes(v, 1, 2), options);
    return {like_input(ops::swapaxes(y, 1, 2), n[0]), k, v};
  }
  if (is_whole) {
    const ops::ScaledDotProductAttention attend(0, by_flag, scale);
    return {like_input(bias ? attend.apply({q, k, v, bias})[0] : attend(q, k, v), n[0]), k, v};
  }
  const auto repeated = [&](const Tensor& x) {
    return ops::repeat_interleave(x, q.shape()[1] / std::max<int64_t>(x.shape()[1], 1), 1);
  };
  Tensors stages = {ops::MatMul(false, true)(q, repeated(k)) * scale};
  stages.push_back(cap == 0 ? stages.back() : ops::tanh(stages.back() / cap) * cap);
  stages.push_back(bias ? stages.back() + bias : stages.back());
  const Tensor blind = ops::equal(stages.back().max({-1}, true), kHidden);
  stages.push_back(ops::where(blind, 0, ops::softmax(ops::where(blind, 0, stages.back()))));
  return {like_input(ops::matmul(stages.back(), repeated(v)), n[0]), k, v, stages[shown]};
}

Tensor rotary(Use& n) {
  const Tensor x = by_heads(n, 0, "num_heads");
  const int64_t size = x.shape()[3];
  const int64_t turned =
      n.integer("rotary_embedding_dim") == 0
          ? size
          : checked_count("rotary_embedding_dim", n.integer("rotary_embedding_dim"), 2, size);
  const auto table = [&](size_t slot) {
    return ops::expand_dims(
        ops::narrow(n.has(3) ? ops::gather(n[slot], n[3]) : n[slot], -1, 0, turned / 2), 1);
  };
  const int64_t axis = n.flag("interleaved") ? 4 : 3;
  Shape pairs = x.shape();
  pairs[3] = turned / 2;
  pairs.insert(pairs.begin() + axis, 2);
  const Tensors parts = ops::unstack(ops::narrow(x, 3, 0, turned).reshape(pairs), axis);
  const Tensor cos = table(1);
  const Tensor sin = table(2);
  const Tensor y = ops::flatten(
      ops::stack({cos * parts[0] - sin * parts[1], sin * parts[0] + cos * parts[1]}, axis), 3);
  return like_input(
      turned == size ? y : ops::concat({y, ops::narrow(x, 3, turned, size - turned)}, 3), n[0]);
}

}  // namespace

void declare_attention(Operators& add) {
  add("Attention", attention);
  add("RotaryEmbedding", rotary);
}

}  // namespace shardwright::internal::onnx
