// The public attention ops that decompose into the one op of core/ops/attention_spec.h.
#include <fmt/format.h>

#include <array>
#include <cmath>

#include "core/op/catalog.h"
#include "core/ops/attention_parts.h"
#include "core/ops/families.h"

namespace shardwright::internal {
namespace {

// MaskedAttention's inputs after q, k and v. Its mask is a bias if it holds floats.
constexpr std::array kSpelledInputs = {
    AttentionInput::kMask,           AttentionInput::kBias,         AttentionInput::kKeyMask,
    AttentionInput::kQueryDocuments, AttentionInput::kKeyDocuments, AttentionInput::kStarts,
    AttentionInput::kSinks};

// What each of a node's inputs after q, k and v is.
std::vector<AttentionInput> spelled_inputs(size_t inputs, const Attrs& attrs) {
  const int64_t skipped =
      attrs.contains(kSkippedInputsAttr) ? attr<int64_t>(attrs, kSkippedInputsAttr) : 0;
  std::vector<AttentionInput> given;
  for (size_t i = 0; i < kSpelledInputs.size(); ++i) {
    if ((skipped >> (kAttentionOperands + i) & 1) == 0) given.push_back(kSpelledInputs[i]);
  }
  if (kAttentionOperands + given.size() < inputs)
    throw ValueError("it has more inputs than its attributes describe");
  given.resize(inputs - kAttentionOperands);
  return given;
}

AttentionSpec spelled_spec(const Attrs& attrs) {
  AttentionSpec spec = AttentionSpec::from(attrs);
  if (!attr<bool>(attrs, "training")) spec.dropout_p = 0;
  check_attention_settings(spec);
  const int64_t window = attrs.contains("window") ? attr<int64_t>(attrs, "window") : 0;
  if (window < 0) throw ValueError(fmt::format("window must be at least 1, not {}", window));
  if (window == 0) return spec;
  for (int64_t* side : {&spec.window_left, &spec.window_right})
    *side = *side < 0 ? window - 1 : std::min(*side, window - 1);
  return spec;
}

AttentionTensors spelled_tensors(const Tensors& inputs, const Attrs& attrs) {
  using enum AttentionInput;
  AttentionTensors x{inputs[0], inputs[1], inputs[2]};
  auto next = inputs.begin() + kAttentionOperands;
  for (const AttentionInput input : spelled_inputs(inputs.size(), attrs)) x[input] = *next++;
  if (x[kBias]) require_float("bias", x[kBias].dtype());
  if (x[kMask] && is_integer(x[kMask].dtype())) {
    throw TypeError(
        "the mask must be bool, true where a key is seen, or floats to add to the scores");
  }
  if (x[kKeyMask] && is_integer(x[kKeyMask].dtype())) x[kKeyMask] = ops::not_equal(x[kKeyMask], 0);
  if (x[kKeyDocuments] && !x[kQueryDocuments]) throw TypeError("key_documents needs documents too");
  if (!x[kKeyDocuments]) x[kKeyDocuments] = x[kQueryDocuments];
  return x;
}

Tensor in_shape(const Tensor& x, const Shape& shape) {
  return x.shape() == shape ? x : x.reshape(shape);
}

Tensor spread_to(const Tensor& x, const Shape& shape) {
  return x.shape() == shape ? x : ops::broadcast_to(x, shape);
}

Shape with_last(Shape leading, const Shape& last) {
  leading.insert(leading.end(), last.begin(), last.end());
  return leading;
}

// Brings q, k and v that only broadcast to each other to the shapes that the one op takes. Each is
// [..., seq, heads, size], and the dimensions before those three become one batch.
class BroadcastAttention {
 public:
  BroadcastAttention(AttentionTensors tensors, const AttentionSpec& spec)
      : x_(std::move(tensors)), spec_(spec) {
    require_float("q", x_.q.dtype());
    // The weights come from q and k alone, and v may spread them over more samples or heads.
    weights_ = broadcast_shape({batch_and_heads(x_.q), batch_and_heads(x_.k)});
    result_ = broadcast_shape({weights_, batch_and_heads(x_.v)});
    batch_.assign(result_.begin(), result_.end() - 1);
  }

  Tensor run() {
    using enum AttentionInput;
    const int64_t queries = x_.q.shape().end()[-3];
    const Shape scores = with_last(weights_, {queries, x_.k.shape().end()[-3]});
    if (x_[kMask]) x_[kMask] = fitted_mask("mask", x_[kMask], scores);
    if (x_[kBias]) x_[kBias] = fitted_mask("bias", x_[kBias], scores);
    if (x_[kMask] && is_float(x_[kMask].dtype())) {
      const Tensor added = std::exchange(x_[kMask], {});
      x_[kBias] = x_[kBias] ? x_[kBias] + added : added;
    }
    if (spec_.dropout_p > 0 && element_count(weights_) != element_count(result_)) {
      x_[kDropoutRows] = flattened(attention_rows(x_.q, with_last(weights_, {queries})),
                                   {result_.back(), queries});
    }

    const DType result_type = promote(x_.q.dtype(), x_.v.dtype());
    const DType dtype = promote(result_type, x_.k.dtype());
    const auto [fewer, more] = std::minmax({heads_of(x_.k), heads_of(x_.v)});
    const int64_t key_heads = fewer == more || fewer == 1 ? more : result_.back();
    x_.q = fitted_heads(converted(x_.q, dtype), result_.back());
    x_.k = fitted_heads(converted(x_.k, dtype), key_heads);
    x_.v = fitted_heads(converted(x_.v, dtype), key_heads);
    const Tensor y = converted(add_attention(x_, spec_)[0], result_type);
    return in_shape(y, with_last(batch_, {queries, result_.back(), y.shape()[3]}));
  }

 private:
  static int64_t heads_of(const Tensor& x) { return x.shape().end()[-2]; }

  // A key head that serves a run of query heads counts as all of them.
  Shape batch_and_heads(const Tensor& x) const {
    Shape shape = x.shape();
    shape.resize(shape.size() - 3);
    const int64_t own = heads_of(x);
    const int64_t heads = heads_of(x_.q);
    shape.push_back(own > 1 && own < heads && heads % own == 0 ? heads : own);
    return shape;
  }

  Tensor flattened(const Tensor& x, const Shape& last) const {
    return in_shape(spread_to(x, with_last(batch_, last)),
                    with_last({element_count(batch_)}, last));
  }

  Tensor fitted_heads(Tensor x, int64_t heads) const {
    if (heads_of(x) > 1 && heads_of(x) < heads)
      x = ops::repeat_interleave(x, heads / heads_of(x), -2);
    const Shape shape = x.shape();
    return flattened(x, {shape.end()[-3], heads, shape.back()});
  }

  // One that is the same for all samples is not repeated.
  Tensor fitted_mask(std::string_view name, const Tensor& mask, const Shape& scores) const {
    Shape shape = mask.shape();
    if (shape.size() < scores.size()) shape.insert(shape.begin(), scores.size() - shape.size(), 1);
    require_fits_scores(name, shape, scores);
    const Shape last(shape.end() - 3, shape.end());
    return element_count(shape) == element_count(last) ? in_shape(mask, with_last({1}, last))
                                                       : flattened(mask, last);
  }

  AttentionTensors x_;
  AttentionSpec spec_;
  Shape weights_;  // The batch's dimensions and the heads, as is the next.
  Shape result_;
  Shape batch_;
};

Tensor masked_attention(const Tensors& x, const Attrs& attrs) {
  if (x[0].ndim() != 4 || x[1].ndim() != 4 || x[2].ndim() != 4) {
    throw ValueError(
        "q must be [batch, seq, heads, size], and k and v [batch, keys, kv_heads, size]");
  }
  return BroadcastAttention(spelled_tensors(x, attrs), spelled_spec(attrs)).run();
}

// The size of the dimension before the last two, which PyTorch takes for the heads.
int64_t torch_heads(const Tensor& x) { return x.ndim() < 3 ? 1 : x.shape().end()[-3]; }

Tensor torch_attention(const Tensors& inputs, const Attrs& attrs) {
  AttentionTensors x = spelled_tensors(inputs, attrs);
  if (x.q.ndim() < 2 || x.k.ndim() < 2 || x.v.ndim() < 2)
    throw ValueError("q, k and v must each be [..., seq, size]");
  bool is_grouped = false;
  for (const Tensor& keys : {x.k, x.v}) {
    if (torch_heads(keys) <= 1 || torch_heads(keys) >= torch_heads(x.q)) continue;
    is_grouped = true;
    if (attr<bool>(attrs, "enable_gqa")) continue;
    throw ValueError(
        fmt::format("enable_gqa is false, but {} query heads would share {} key or value heads",
                    torch_heads(x.q), torch_heads(keys)));
  }
  // With under four dimensions there is one head, unless heads are grouped.
  const int64_t ndim = std::max({x.q.ndim(), x.k.ndim(), x.v.ndim()});
  const bool has_heads = ndim >= 4 || is_grouped;
  for (Tensor* heads : {&x.q, &x.k, &x.v}) {
    *heads = has_heads && heads->ndim() > 2 ? ops::swapaxes(*heads, -3, -2)
                                            : ops::expand_dims(*heads, -2);
  }
  Tensor& mask = x[AttentionInput::kMask];
  if (mask && !has_heads && mask.ndim() > 2) mask = ops::expand_dims(mask, -3);
  const Tensor y = BroadcastAttention(x, spelled_spec(attrs)).run();
  if (has_heads) return ops::swapaxes(y, -3, -2);
  Shape shape = y.shape();
  shape.erase(shape.end() - 2);
  return y.reshape(shape);
}

// A model may say what it knows of its starts, so that kernels can use a band: that none lies more
// than "window_left" before its query, and with "only_window", that they hide nothing else.
Tensors packed_attention(const Tensors& x, const Attrs& attrs) {
  const Types types = TensorAccess::ir(x[0])->types(values_of(x));
  check_attention_heads(types);
  require_aligned_keys(types, attrs);
  require_integer("starts", x[3].dtype());
  const Shape& q = types[0].shape;
  require_attention_shape("starts", x[3].shape(), "[batch, seq]", {q[0], q[1]});
  AttentionTensors tensors{x[0], x[1], x[2]};
  AttentionSpec spec{.scale = attr<double>(attrs, "scale"), .causal = true};
  if (attrs.contains("window_left")) spec.window_left = attr<int64_t>(attrs, "window_left");
  if (!attrs.contains("only_window") || !attr<bool>(attrs, "only_window")) {
    // A query always sees itself.
    tensors[AttentionInput::kStarts] =
        ops::minimum(converted(x[3], DType::kInt64), iota(x[0], q[1]));
  }
  return add_attention(tensors, spec);
}

// A mark may shard any of these indices. Where the one op cannot, its inputs are gathered for it.
// `heads_first` is PyTorch's order, [..., heads, seq, size].
Rule spelled_attention_rule(const Types& inputs, const Attrs& attrs, bool heads_first) {
  size_t ndim = 0;
  for (int i = 0; i < kAttentionOperands; ++i) ndim = std::max(ndim, inputs[i].shape.size());
  // The size of an input in the dimension that is `place` from the end.
  const auto size_at = [&](int input, size_t place) {
    const Shape& shape = inputs[input].shape;
    return place > shape.size() ? 1 : shape[shape.size() - place];
  };
  const auto most_at = [&](size_t place) {
    return std::max({size_at(0, place), size_at(1, place), size_at(2, place)});
  };
  const size_t heads_at = heads_first ? 3 : 2;
  const size_t seq_at = heads_first ? 2 : 3;

  Rule rule;
  Rule::Dims batch;
  for (size_t place = ndim; place > 3; --place) batch.push_back({rule.add(most_at(place))});
  const std::vector<int> seq = {rule.add(size_at(0, seq_at))};
  // A query head is (key head, group), as in the one op.
  const int64_t key_heads = std::max(size_at(1, heads_at), size_at(2, heads_at));
  const std::vector<int> key_head = {rule.add(key_heads)};
  std::vector<int> head = key_head;
  if (key_heads > 0 && most_at(heads_at) > key_heads)
    head.push_back(rule.add(most_at(heads_at) / key_heads));
  const std::vector<int> keys = {rule.add(size_at(1, seq_at))};
  const std::vector<int> size = {rule.add(size_at(1, 1))};
  const std::vector<int> width = {rule.add(size_at(2, 1))};

  const auto after_batch = [&](const Rule::Dims& last) {
    Rule::Dims dims = batch;
    dims.insert(dims.end(), last.end() - static_cast<int64_t>(ndim - batch.size()), last.end());
    return dims;
  };
  const auto ordered = [&](const auto& position, const auto& heads, const auto& last) {
    return heads_first ? after_batch({heads, position, last})
                       : after_batch({position, heads, last});
  };
  for (const Rule::Dims& whole :
       {ordered(seq, head, size), ordered(keys, key_head, size), ordered(keys, key_head, width)})
    rule.inputs.push_back(broadcast_dims(whole, inputs[rule.inputs.size()].shape, rule));
  for (const AttentionInput input : spelled_inputs(inputs.size(), attrs)) {
    rule.inputs.push_back(dims_of_attention_input(input, inputs[rule.inputs.size()].shape,
                                                  after_batch({head, seq, keys}), rule));
  }
  rule.outputs = {ordered(seq, head, width)};
  return rule;
}

}  // namespace

void declare_attention_spellings(OpList& op) {
  op("PackedAttention")
      .inputs({"q", "k", "v", "starts"})
      .doc(
          "Causal attention for packed documents or a sliding window. Query t of a sample sees "
          "itself, and the keys before it from starts[sample, t] on.")
      .settings("float scale=None")
      .function("packed_attention")
      .attr("scale", 0.0)
      .attr("causal", true)
      .traits(kMatrix)
      .composite(packed_attention)
      .saves(1)
      .rule([](const Types& inputs, const Types& /*outputs*/) {
        AttentionSpec spec{.causal = true};
        spec.set(AttentionInput::kStarts);
        return attention_rule(inputs, spec, kAttentionOperands);
      });

  const auto declare = [&](const char* name, bool heads_first) -> Op& {
    Op& made = op(name).attr("scale", 0.0).attr("training", true).traits(kMatrix | kRandom);
    made.node_rule_fn = [heads_first](const Types& inputs, const Attrs& attrs) {
      return spelled_attention_rule(inputs, attrs, heads_first);
    };
    return made;
  };
  const std::string first_settings = "bool causal=False, float scale=None, float dropout_p=0.0, ";
  const std::string last_settings =
      "int window=None, int window_left=None, int window_right=None, int query_offset=None, int "
      "key_offset=None, float softcap=None";
  declare("MaskedAttention", /*heads_first=*/false)
      .inputs({"q", "k", "v", "mask?", "bias?", "key_mask?", "documents?", "key_documents?",
               "starts?", "sinks?"})
      .doc(
          "Attention in which a query sees only the keys that all of these allow, and gives zeros "
          "if it sees none. `key_mask[batch, keys]` is false or 0 for padding. A query sees only "
          "the keys of its own `documents[batch, seq]`; give `key_documents` where the keys are "
          "other tokens. It sees none before `starts[batch, seq]`. With `window` it sees the keys "
          "that are under so many positions away, and with `window_left` and `window_right` at "
          "most so many before and after it. Positions count from `query_offset` and "
          "`key_offset`. `mask` broadcasts to [batch, heads, seq, keys], and is true where a key "
          "is seen, or is floats. Scores become softcap * tanh(score / softcap), and then get "
          "`bias` and a float mask added. `sinks[heads]` is the score of one more key, whose value "
          "is zero. It stores no scores for the backward pass.")
      .settings(first_settings + last_settings)
      .function("attention", "Tensor q, Tensor k, Tensor v, Tensor mask=None, " + first_settings +
                                 "Tensor bias=None, Tensor key_mask=None, Tensor documents=None, "
                                 "Tensor key_documents=None, Tensor starts=None, Tensor "
                                 "sinks=None, " +
                                 last_settings)
      .traits(kSkipsInputs)
      .fuses_as("Attention")
      .composite(masked_attention);
  declare("ScaledDotProductAttention", /*heads_first=*/true)
      .inputs({"q", "k", "v", "mask?"})
      .doc("MaskedAttention on [..., heads, seq, size], as in PyTorch.")
      .settings(
          "float dropout_p=0.0, bool is_causal:causal=False, float scale=None, bool "
          "enable_gqa=True")
      .function("scaled_dot_product_attention")
      .composite(torch_attention);
}

}  // namespace shardwright::internal

namespace shardwright::ops {

Tensor attention(const Operand& q, const Operand& k, const Operand& v,
                 const AttentionOptions& options) {
  const AttentionOptions& o = options;
  Attrs attrs = {{"causal", o.causal}, {"scale", o.scale}, {"dropout_p", o.dropout_p}};
  for (const auto& [name, value, absent] : {std::tuple("window", Attr(o.window), Attr(int64_t{0})),
                                            {"window_left", o.window_left, int64_t{-1}},
                                            {"window_right", o.window_right, int64_t{-1}},
                                            {"query_offset", o.query_offset, int64_t{0}},
                                            {"key_offset", o.key_offset, int64_t{0}},
                                            {"softcap", o.softcap, 0.0}}) {
    if (value != absent) attrs[name] = value;
  }
  std::vector<Operand> inputs = {q, k, v};
  int64_t skipped = 0;
  int slot = internal::kAttentionOperands;
  for (const Tensor* input :
       {&o.mask, &o.bias, &o.key_mask, &o.documents, &o.key_documents, &o.starts, &o.sinks}) {
    if (*input) inputs.emplace_back(*input, q.location);
    if (!*input) skipped |= int64_t{1} << slot;
    ++slot;
  }
  attrs[internal::kSkippedInputsAttr] = skipped;
  return internal::PrimitiveAccess::make("MaskedAttention", attrs).apply(inputs)[0];
}

}  // namespace shardwright::ops
