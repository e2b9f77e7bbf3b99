// The one attention op, FlashAttention, and the description of what each of its queries sees. The
// public attention ops are spellings of it.
//
//   q[b, s, h, d], k[b, t, kv, d], v[b, t, kv, e] -> y[b, s, h, e], lse[b, h, s]
//
// Query head i uses key head i / (h / kv). For query i and key j:
//
//   score  = scale * (q_i . k_j)
//   score  = softcap * tanh(score / softcap)     if there is a soft cap
//   score += bias[b, h, i, j]                    if there is a bias
//   score  = -infinity                           unless i sees j
//   lse    = log(sum of exp(score) over j, plus exp(sinks[h]) if there are sinks)
//   weight = exp(score - lse)
//   weight = 0 or weight / (1 - dropout_p)       if there is dropout
//   y_i    = sum of weight * v_j over j
//
// Query i sees key j if j is in the band (see `first_key`), and each optional input that is present
// allows it. A query whose scores are all -infinity gives zeros, and adds to no gradient.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "core/base/types.h"
#include "core/graph/tensor.h"

namespace shardwright::internal {

// The optional inputs. Those that are present follow the required inputs, in this order.
enum class AttentionInput : uint8_t {
  kStarts,          // Integers [b, s]. Query i sees no key j < starts[b, i].
  kQueryDocuments,  // Integers [b, s], of any values. They come with the next input.
  kKeyDocuments,    // Integers [b, t]. A query sees only the keys whose document equals its own.
  kKeyMask,         // Bools [b, t], false for a key that no query sees, such as padding.
  kMask,            // Bools [b, h, s, t], true where a key is seen. Any size but t may be 1.
  kBias,            // Floats [b, h, s, t]. Any size but t may be 1.
  kSinks,           // Floats [h]: the score of one more key, whose value is zero.
  // These two are present if and only if dropout_p > 0. A weight is dropped where
  // random_word(seed[0], seed[1], rows[b, h, i] * t + j) < dropout_threshold(dropout_p), which is
  // what the Dropout op does to the whole [b, h, s, t] weights. If dropout_p is 1, y is zero.
  kDropoutRows,  // int64 [b, h, s]: the number of each row in the whole, unsharded weights.
  kDropoutSeed,  // int64 [2]: the bits of the node's random key, and the step.
};
inline constexpr int kAttentionInputKinds = 9;

// The op's required inputs are (q, k, v). Its gradient's are (q, k, v, y, lse, dy), and that gives
// (dq, dk, dv), and then the bias's gradient if `bias_gradient` is set.
inline constexpr int kAttentionOperands = 3;
inline constexpr int kAttentionGradOperands = 6;

// The attributes of the op, of its gradient, and of their library calls.
struct AttentionSpec {
  static constexpr int64_t kNoWindow = -1;

  // An attribute that is absent has the default below. What kernels need is inline, as the CUDA
  // module links none of the graph's code.
  static AttentionSpec from(const Attrs& attrs) {
    AttentionSpec spec;
    visit_fields(spec, [&]<typename T>(const char* name, T& field) {
      if (attrs.contains(name)) field = attr<T>(attrs, name);
    });
    return spec;
  }
  Attrs attrs() const;

  bool has(AttentionInput input) const { return (inputs >> static_cast<int>(input) & 1) != 0; }
  void set(AttentionInput input, bool is_present = true) {
    const int64_t bit = int64_t{1} << static_cast<int>(input);
    inputs = is_present ? inputs | bit : inputs & ~bit;
  }
  // The place of an optional input among all the inputs, of which `required` come first, or -1.
  int slot(AttentionInput input, int required) const {
    const uint64_t earlier = (uint64_t{1} << static_cast<int>(input)) - 1;
    return has(input) ? required + std::popcount(static_cast<uint64_t>(inputs) & earlier) : -1;
  }
  int optional_inputs() const { return std::popcount(static_cast<uint64_t>(inputs)); }

  bool has_band() const { return causal || window_left >= 0 || window_right >= 0; }
  // Of `keys` keys, the band lets a query see those from `first_key` up to, but not including,
  // `end_key`. Neither decreases from one query to the next, and 0 <= first <= end <= keys.
  int64_t first_key(int64_t query, int64_t keys) const {
    return window_left < 0 ? 0 : std::clamp<int64_t>(diagonal(query) - window_left, 0, keys);
  }
  int64_t end_key(int64_t query, int64_t keys) const {
    if (!causal && window_right < 0) return keys;
    return std::clamp<int64_t>(diagonal(query) + (causal ? 0 : window_right) + 1, 0, keys);
  }
  // The key that is at the query's own position.
  int64_t diagonal(int64_t query) const { return query + query_offset - key_offset; }
  // The share of the [queries, keys] scores that lie in the band, by area. Causal attention has
  // 1/2.
  double band_share(int64_t queries, int64_t keys) const;
  // The most keys that one query sees.
  double band_width(int64_t keys) const {
    const bool is_bounded = window_left >= 0 && (causal || window_right >= 0);
    const int64_t width = window_left + 1 + (causal ? 0 : window_right);
    return static_cast<double>(is_bounded ? std::min(width, keys) : keys);
  }

  bool operator==(const AttentionSpec&) const = default;

  double scale = 0;  // When the op is applied, 0 becomes 1 / sqrt(d).
  // A query sees no key at a later position. Without offsets, query 0 is at key 0, whatever s and
  // t.
  bool causal = false;
  // How many positions before and after its own a query sees. A "sliding window of w" is causal,
  // with a `window_left` of w - 1.
  int64_t window_left = kNoWindow;
  int64_t window_right = kNoWindow;
  // The positions of the first query and the first key. Only the band depends on them.
  int64_t query_offset = 0;
  int64_t key_offset = 0;
  double softcap = 0;  // 0 for none.
  double dropout_p = 0;
  bool bias_gradient = false;  // Only the gradient sets it.
  int64_t inputs = 0;          // A bit for each optional input that is present.

 private:
  // Calls `visit` with the name of each attribute, and its field.
  template <typename Spec, typename Visit>
  static void visit_fields(Spec& spec, const Visit& visit) {
    visit("scale", spec.scale);
    visit("causal", spec.causal);
    visit("window_left", spec.window_left);
    visit("window_right", spec.window_right);
    visit("query_offset", spec.query_offset);
    visit("key_offset", spec.key_offset);
    visit("softcap", spec.softcap);
    visit("dropout_p", spec.dropout_p);
    visit("bias_gradient", spec.bias_gradient);
    visit("optional_inputs", spec.inputs);
  }
};

// The op's inputs by name. Those that are absent are empty.
struct AttentionTensors {
  // From the inputs of a node, of which `required` come first.
  static AttentionTensors from(const std::vector<Tensor>& inputs, const AttentionSpec& spec,
                               int required = kAttentionOperands);

  Tensor& operator[](AttentionInput input) { return optional[static_cast<size_t>(input)]; }
  const Tensor& operator[](AttentionInput input) const {
    return optional[static_cast<size_t>(input)];
  }

  Tensor q;
  Tensor k;
  Tensor v;
  std::array<Tensor, kAttentionInputKinds> optional = {};
};

// Adds the op to the graph of its inputs, and returns y and lse. It sets `spec.inputs`, and makes
// those of dropout's inputs that are not given, from the random key of the graph's current origin.
// The other optional inputs are broadcast as in NumPy. A mask that varies only by sample and key
// becomes a key mask, and a band that hides nothing is dropped.
std::vector<Tensor> add_attention(AttentionTensors tensors, AttentionSpec spec);

// Dropout's row numbers, 0, 1, 2 and so on in this shape, in the graph of `beside`.
Tensor attention_rows(const Tensor& beside, const Shape& shape);

}  // namespace shardwright::internal
