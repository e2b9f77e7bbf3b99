// Attention as its formula, in plain ops. It runs only where a user asks for the pure expansion, or
// an input is empty, since its memory is quadratic in the sequence.
//
// The letters of the equations are batch, key head, group, seq, keys (t) and size.
#include <limits>

#include "core/ops/attention_parts.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

constexpr double kUnseenScore = -std::numeric_limits<double>::infinity();

// The softmax of all the scores, as [batch, key head, group, seq, keys].
class WholeSoftmax {
 public:
  using enum AttentionInput;

  WholeSoftmax(const Tensors& inputs, const Attrs& attrs, int required)
      : spec(AttentionSpec::from(attrs)),
        x(AttentionTensors::from(inputs, spec, required)),
        narrow(x.q.dtype()),
        wide(widen(narrow)),
        batch_(x.q.shape()[0]),
        queries_(x.q.shape()[1]),
        keys_(x.k.shape()[1]),
        key_heads_(x.k.shape()[2]),
        group_(key_heads_ == 0 ? 0 : x.q.shape()[2] / key_heads_) {
    Tensor scores = general_matmul("bskgd,btkd->bkgst", grouped(x.q), x.k, wide) * spec.scale;
    if (spec.softcap != 0) {
      capped = ops::tanh(scores / spec.softcap);
      scores = capped * spec.softcap;
    }
    if (x[kBias]) scores = scores + like_scores(converted(x[kBias], wide));
    for (const Tensor& seen : conditions()) scores = ops::where(seen, scores, kUnseenScore);

    Tensor top = keys_ == 0 ? scores.sum({-1}, true) : scores.max({-1}, true);
    const Tensor sinks =
        x[kSinks] ? converted(x[kSinks], wide).reshape({key_heads_, group_, 1, 1}) : Tensor();
    if (sinks) top = ops::maximum(top, sinks);
    top = ops::where(ops::equal(top, kUnseenScore), 0, top);
    const Tensor powers = ops::exp(scores - top);
    Tensor total = powers.sum({-1}, true);
    if (sinks) total = total + ops::exp(sinks - top);
    weights = powers / ops::where(ops::equal(total, 0), 1, total);
    log_sum_exp = (top + ops::log(total)).reshape({batch_, key_heads_ * group_, queries_});
  }

  // From [batch, seq, heads, size].
  Tensor grouped(const Tensor& heads) const {
    return heads.reshape({batch_, queries_, key_heads_, group_, heads.shape()[3]});
  }

  // From [batch, heads, seq, keys], where any size may be 1.
  Tensor like_scores(const Tensor& matrix) const {
    const Shape shape = matrix.shape();
    const bool by_head = shape[1] != 1;
    return matrix.reshape(
        {shape[0], by_head ? key_heads_ : 1, by_head ? group_ : 1, shape[2], shape[3]});
  }

  Tensor dropped(const Tensor& values) const {
    const double p = spec.dropout_p;
    if (p == 0) return values;
    const Tensor drops = apply("DroppedWeights", {x[kDropoutRows], x[kDropoutSeed]},
                               {{"keys", keys_}, {"dropout_p", p}});
    return ops::where(like_scores(drops), 0, values * (p < 1 ? 1 / (1 - p) : 0));
  }

  AttentionSpec spec;
  AttentionTensors x;
  DType narrow;
  DType wide;
  Tensor capped;  // The tanh of soft-capping.
  Tensor weights;
  Tensor log_sum_exp;

 private:
  // A query sees a key where all of these are true.
  Tensors conditions() const {
    const auto by_query = [&](const Tensor& t) { return t.reshape({batch_, 1, 1, queries_, 1}); };
    const auto by_key = [&](const Tensor& t) { return t.reshape({batch_, 1, 1, 1, keys_}); };
    const Tensor key = iota(x.q, keys_);
    const Tensor diagonal = iota(x.q, queries_).reshape({queries_, 1}) + spec.diagonal(0);
    Tensors all;
    if (spec.causal) all.push_back(key <= diagonal);
    if (spec.window_left >= 0) all.push_back(diagonal - spec.window_left <= key);
    if (spec.window_right >= 0) all.push_back(key <= diagonal + spec.window_right);
    if (x[kStarts]) all.push_back(by_query(x[kStarts]) <= key);
    if (x[kQueryDocuments])
      all.push_back(ops::equal(by_query(x[kQueryDocuments]), by_key(x[kKeyDocuments])));
    if (x[kKeyMask]) all.push_back(by_key(x[kKeyMask]));
    if (x[kMask]) all.push_back(like_scores(x[kMask]));
    return all;
  }

  int64_t batch_;
  int64_t queries_;
  int64_t keys_;
  int64_t key_heads_;
  int64_t group_;
};

}  // namespace

Tensors pure_attention(const Tensors& x, const Attrs& attrs) {
  const WholeSoftmax s(x, attrs, kAttentionOperands);
  const Tensor mixed = general_matmul("bkgst,btkd->bskgd",
                                      converted(s.dropped(s.weights), s.narrow), x[2], s.narrow);
  Shape shape = x[0].shape();
  shape[3] = x[2].shape()[3];
  return {mixed.reshape(shape), s.log_sum_exp};
}

Tensors pure_attention_grad(const Tensors& x, const Attrs& attrs) {
  const WholeSoftmax s(x, attrs, kAttentionGradOperands);
  const Tensor dy = s.grouped(x[5]);
  const Tensor by_weight = s.dropped(general_matmul("bskgd,btkd->bkgst", dy, x[2], s.wide));
  const Tensor by_score = s.weights * (by_weight - (s.weights * by_weight).sum({-1}, true));
  const Tensor uncapped = s.capped ? by_score * (1 - s.capped * s.capped) : by_score;
  const Tensor by_product = converted(uncapped * s.spec.scale, s.narrow);
  Tensors grads = {
      general_matmul("bkgst,btkd->bskgd", by_product, x[1], s.narrow).reshape(x[0].shape()),
      general_matmul("bkgst,bskgd->btkd", by_product, s.grouped(x[0]), s.narrow),
      general_matmul("bkgst,bskgd->btkd", converted(s.dropped(s.weights), s.narrow), dy, s.narrow)};
  if (s.spec.bias_gradient) {
    const Tensor bias = s.x[AttentionInput::kBias];
    grads.push_back(unbroadcast(by_score, s.like_scores(bias)).reshape(bias.shape()));
  }
  return grads;
}

}  // namespace shardwright::internal
