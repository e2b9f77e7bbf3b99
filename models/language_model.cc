#include "models/language_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "core/ops/ops.h"
#include "models/layers.h"

namespace shardwright::models {
namespace {

using layers::Layers;
using layers::named;

constexpr double kStddev = 0.02;
constexpr int64_t kMaxLayers = 4096;
constexpr double kMaxWeights = 1e14;

void check(const Config& c) {
  for (const auto& [name, size] :
       std::initializer_list<std::pair<const char*, int64_t>>{{"layers", c.layers},
                                                              {"width", c.width},
                                                              {"heads", c.heads},
                                                              {"kv_heads", c.kv_heads},
                                                              {"ffn", c.ffn},
                                                              {"vocab", c.vocab},
                                                              {"seq", c.seq},
                                                              {"batch", c.batch}}) {
    if (size < 1)
      throw ValueError(fmt::format("the model's {} must be at least 1, not {}", name, size));
  }
  if (c.layers > kMaxLayers) {
    throw ValueError(fmt::format("{} layers are past the limit of {}", c.layers, kMaxLayers));
  }
  const auto real = [](int64_t size) { return static_cast<double>(size); };
  const double in_layer =
      4 * real(c.width) + 3 * real(c.ffn) * real(std::max<int64_t>(c.experts, 1));
  if (real(c.width) * (real(c.layers) * in_layer + 2 * real(c.vocab)) > kMaxWeights)
    throw ValueError("the model is past the limit of 100 trillion weights");
  if ((c.head_size == 0 && c.width % c.heads != 0) || c.heads % c.kv_heads != 0) {
    throw ValueError(fmt::format("kv_heads ({}) must divide heads ({}), and heads the width ({})",
                                 c.kv_heads, c.heads, c.width));
  }
  if (c.family == Family::kGpt2 && c.kv_heads != c.heads) {
    throw ValueError("a GPT-2 model has as many kv_heads as heads");
  }
  if (c.positions != 0 && c.seq > c.positions) {
    throw ValueError(fmt::format("the model has {} positions, so a sequence cannot have {} tokens",
                                 c.positions, c.seq));
  }
  if (c.pad_token && (*c.pad_token < 0 || *c.pad_token >= c.vocab)) {
    throw ValueError(
        fmt::format("the pad token {} is outside the vocabulary of {}", *c.pad_token, c.vocab));
  }
  if (c.head_size < 0 || (c.head_size > 0 && c.family == Family::kGpt2))
    throw ValueError("head_size is a Llama's, and is not negative");
  if (!(c.rope_factor > 0) ||
      (c.rope_slowed_period != 0 &&
       !(c.rope_kept_period > 0 && c.rope_kept_period <= c.rope_slowed_period))) {
    throw ValueError(
        "rotary scaling needs a factor above 0, and a kept period no longer than the slowed one");
  }
  if (!c.windows.empty() && (std::ssize(c.windows) != c.layers || std::ranges::min(c.windows) < 0))
    throw ValueError("windows has one for each layer, and none is negative");
  if (c.experts != 0 && (c.family != Family::kLlama || c.top_k < 1 || c.top_k > c.experts ||
                         !(c.capacity_factor > 0))) {
    throw ValueError(
        "experts need a Llama, a top_k from 1 to their number, and a capacity_factor above 0");
  }
}

class Builder {
 public:
  Builder(const Config& config, Graph graph)
      : c_(config), graph_(std::move(graph)), gpt2_(c_.family == Family::kGpt2) {}

  Tensor logits(const Tensor& tokens) {
    if (c_.packed) positions_ = graph_.input("positions", tokens.shape(), DType::kInt32);
    const Layers top(graph_);
    const Tensor table = top.parameter("embed.weight", {c_.vocab, c_.width}, init::normal(kStddev));
    Attrs lookup = {{"axis", int64_t{0}}};
    if (c_.pad_token) lookup["padding_idx"] = *c_.pad_token;
    Tensor x = named("embed",
                     shardwright::internal::PrimitiveAccess::make("Gather", lookup)(table, tokens));
    if (gpt2_) {
      Tensor rows = top.parameter("positions.weight", {std::max(c_.seq, c_.positions), c_.width},
                                  init::normal(kStddev));
      if (c_.packed || c_.positions > c_.seq) {
        rows = named("position_rows",
                     ops::embedding(c_.packed ? positions_ : graph_.arange(c_.seq), rows));
      }
      x = named("positions", x + rows);
    } else {
      make_angles();
    }
    x = dropped(x, c_.embedding_dropout);
    for (int64_t layer = 0; layer < c_.layers; ++layer)
      make_starts(models::layers::window_of(c_, layer));
    if (c_.experts > 0) balance_ = graph_.full({c_.batch}, 0);
    for (int64_t layer = 0; layer < c_.layers; ++layer) {
      x = top.within(fmt::format("blocks.{}", layer), [&](const Layers& layers) {
        return block(layers, x, models::layers::window_of(c_, layer));
      });
    }
    x = norm(top, "norm", x);
    const Tensor head =
        c_.tied_head ? table : top.parameter("head.weight", table.shape(), init::normal(kStddev));
    return named("head", ops::MatMul(false, true)(x, head));
  }

  // After `logits`.
  Tensor with_balance(const Tensor& loss) const {
    if (!balance_) return loss;
    return named("balanced_loss",
                 loss + balance_.mean() * (c_.balance_weight / static_cast<double>(c_.layers)));
  }

 private:
  int64_t head_size() const { return c_.head_size > 0 ? c_.head_size : c_.width / c_.heads; }

  // The layers that write to the residual stream start smaller, as there are 2 * layers of them.
  double residual_stddev() const {
    return kStddev / std::sqrt(2.0 * static_cast<double>(c_.layers));
  }

  // In float64, since float32 cannot tell neighbouring angles apart at long positions.
  void make_angles() {
    const Graph::Scope scope(graph_, "rotary");
    const int64_t half = head_size() / 2;
    Tensor rates = ops::pow(c_.rope_theta, graph_.arange(half, DType::kFloat64) / -half);
    if (c_.rope_factor != 1) rates = rates * graph_.constant(slowings(half));
    const Tensor angles = graph_.arange(c_.seq, DType::kFloat64).reshape({c_.seq, 1}) * rates;
    cos_ = ops::cos(angles).astype(DType::kFloat32);
    sin_ = ops::sin(angles).astype(DType::kFloat32);
  }

  Array slowings(int64_t half) const {
    Array factors(DType::kFloat64, {half});
    for (int64_t i = 0; i < half; ++i) {
      const double period =
          2 * std::numbers::pi *
          std::pow(c_.rope_theta, static_cast<double>(i) / static_cast<double>(half));
      const double kept = period >= c_.rope_slowed_period ? 0
                          : period <= c_.rope_kept_period
                              ? 1
                              : (c_.rope_slowed_period / period - 1) /
                                    (c_.rope_slowed_period / c_.rope_kept_period - 1);
      factors.set(i, kept + (1 - kept) / c_.rope_factor);
    }
    return factors;
  }

  // Rotations depend only on the distance between tokens, so theirs need not start again.
  void make_starts(int64_t window) {
    if (starts_.contains(window) || (window == 0 && !c_.packed)) return;
    const Graph::Scope scope(graph_, window == 0 ? "starts" : fmt::format("window{}", window));
    const Tensor most = graph_.full(
        {c_.batch, c_.seq}, static_cast<double>(window > 0 ? window - 1 : c_.seq), DType::kInt32);
    starts_[window] =
        graph_.arange(c_.seq, DType::kInt32) - (c_.packed ? ops::minimum(positions_, most) : most);
  }

  static Tensor dropped(const Tensor& x, double p) {
    return p == 0 ? x : named("dropout", ops::dropout(x, p));
  }

  // A `window` of 0 is none, and then a model that is not packed has no starts.
  Tensor mix(const std::vector<Tensor>& qkv, int64_t window) {
    const Tensor starts = starts_[window];
    if (c_.attention_dropout > 0) {
      ops::AttentionOptions options{.causal = true, .dropout_p = c_.attention_dropout};
      options.window = window;
      options.starts = starts;
      return ops::attention(qkv[0], qkv[1], qkv[2], options);
    }
    if (!starts) return ops::attention(qkv[0], qkv[1], qkv[2], true);
    Attrs hints;
    if (window > 0) hints = {{"window_left", window - 1}, {"only_window", !c_.packed}};
    return shardwright::internal::PrimitiveAccess::make("PackedAttention", hints)
        .apply({qkv[0], qkv[1], qkv[2], starts})[0];
  }

  Tensor norm(const Layers& layers, const std::string& name, const Tensor& x) const {
    return gpt2_ ? layers.layer_norm(name, x, c_.norm_eps) : layers.rms_norm(name, x, c_.norm_eps);
  }

  Tensor block(const Layers& layers, const Tensor& input, int64_t window) {
    Tensor normed = norm(layers, "norm1", input);
    const Tensor x = named("residual", input + layers.within("attn", [&](const Layers& inner) {
      return dropped(attention(inner, normed, window), c_.residual_dropout);
    }));
    normed = norm(layers, "norm2", x);
    return named("output", x + layers.within("mlp", [&](const Layers& inner) {
      return dropped(c_.experts > 0 ? mixture(inner, normed) : mlp(inner, normed),
                     c_.residual_dropout);
    }));
  }

  Tensor attention(const Layers& layers, const Tensor& x, int64_t window) {
    const auto heads = [&](const Tensor& flat) {
      return flat.reshape({c_.batch, c_.seq, -1, head_size()});
    };
    std::vector<Tensor> qkv;
    if (gpt2_) {
      // The three are a dimension of their own, so that each can be sharded by heads.
      const Tensor fused = layers.linear("qkv", x, 3 * c_.width, true, kStddev);
      for (const Tensor& part : ops::split(fused.reshape({c_.batch, c_.seq, 3, c_.width}), 3, 2)) {
        qkv.push_back(heads(part));
      }
    } else {
      const auto projected = [&](const std::string& name, int64_t count) {
        return heads(layers.linear(name, x, count * head_size(), c_.qkv_bias, kStddev));
      };
      const auto rotated = [&](const std::string& name, int64_t count) {
        const Tensor y = projected(name, count);
        return ops::rotary(c_.qk_norm ? norm(layers, name + "_norm", y) : y, cos_, sin_);
      };
      qkv = {rotated("q", c_.heads), rotated("k", c_.kv_heads), projected("v", c_.kv_heads)};
    }
    const Tensor mixed = named("mix", mix(qkv, window));
    return layers.linear("out", mixed.reshape({c_.batch, c_.seq, c_.heads * head_size()}), c_.width,
                         gpt2_ || c_.out_bias, residual_stddev());
  }

  Tensor mlp(const Layers& layers, const Tensor& x) const {
    const bool bias = gpt2_ || c_.mlp_bias;
    Tensor hidden = layers.linear("up", x, c_.ffn, bias, kStddev);
    if (gpt2_) {
      hidden = named("act", ops::gelu(hidden, "tanh"));
    } else {
      const Tensor gate = named("act", ops::silu(layers.linear("gate", x, c_.ffn, bias, kStddev)));
      hidden = named("act_gated", gate * hidden);
    }
    return layers.linear("down", hidden, c_.width, bias, residual_stddev());
  }

  Tensor mixture(const Layers& layers, const Tensor& x) {
    const auto each = [&](const std::string& name, const Tensor& rows, int64_t outputs,
                          double stddev) {
      return named(name,
                   ops::matmul(rows, layers.parameter(name + ".weight",
                                                      {c_.experts, rows.shape().back(), outputs},
                                                      init::normal(stddev))));
    };
    const double share = c_.capacity_factor * static_cast<double>(c_.seq * c_.top_k) /
                         static_cast<double>(c_.experts);
    const auto capacity =
        static_cast<int64_t>(std::ceil(std::min(share, static_cast<double>(c_.seq))));
    const std::vector<Tensor> routed = ops::route_tokens(
        layers.linear("router", x, c_.experts, false, kStddev), c_.top_k, capacity, c_.top_k > 1);
    const Tensor slots = named("route", routed[0]);
    balance_ = named("balance", balance_ + routed[2]);
    const Tensor rows = named("dispatch", ops::dispatch_tokens(x, slots, c_.experts, capacity));
    const Tensor up = each("up", rows, c_.ffn, kStddev);
    const Tensor gate = named("act", ops::silu(each("gate", rows, c_.ffn, kStddev)));
    const Tensor down = each("down", named("act_gated", gate * up), c_.width, residual_stddev());
    return named("combine", ops::combine_tokens(down, slots, routed[1]));
  }

  const Config& c_;
  Graph graph_;
  bool gpt2_;
  Tensor positions_;
  std::map<int64_t, Tensor> starts_;  // Each query's first key, by window.
  Tensor cos_;
  Tensor sin_;
  Tensor balance_;  // Of each sequence, summed over the layers so far.
};

}  // namespace

LanguageModel build(const Config& config, uint64_t seed) {
  check(config);
  const Graph graph(seed);
  const Tensor tokens = graph.input("tokens", {config.batch, config.seq}, DType::kInt32);
  const Tensor targets = graph.input("targets", tokens.shape(), DType::kInt32);
  Builder builder(config, graph);
  const Tensor logits = builder.logits(tokens);
  return {config, graph, logits,
          builder.with_balance(named("loss", ops::cross_entropy(logits, targets)))};
}

}  // namespace shardwright::models
