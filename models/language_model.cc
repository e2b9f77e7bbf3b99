#include "models/language_model.h"

#include <fmt/format.h>

#include <cmath>

#include "core/ops.h"
#include "models/layers.h"

namespace shardwright::models {
namespace {

using internal::Layers;
using internal::named;

constexpr double kStddev = 0.02;
constexpr int64_t kMaxLayers = 4096;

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
  if (c.width % c.heads != 0 || c.heads % c.kv_heads != 0) {
    throw ValueError(fmt::format("kv_heads ({}) must divide heads ({}), and heads the width ({})",
                                 c.kv_heads, c.heads, c.width));
  }
  if (c.family == Family::kGpt2 && c.kv_heads != c.heads) {
    throw ValueError("a GPT-2 model has as many kv_heads as heads");
  }
}

class Builder {
 public:
  Builder(const Config& config, Graph graph)
      : c_(config), graph_(std::move(graph)), gpt2_(c_.family == Family::kGpt2) {}

  Tensor logits(const Tensor& tokens) {
    const Layers top(graph_);
    const Tensor table = top.parameter("embed.weight", {c_.vocab, c_.width}, init::normal(kStddev));
    Tensor x = named("embed", ops::embedding(tokens, table));
    if (gpt2_) {
      x = named("positions",
                x + top.parameter("positions.weight", {c_.seq, c_.width}, init::normal(kStddev)));
    } else {
      make_angles();
    }
    for (int64_t layer = 0; layer < c_.layers; ++layer) {
      x = top.within(fmt::format("blocks.{}", layer),
                     [&](const Layers& layers) { return block(layers, x); });
    }
    x = norm(top, "norm", x);
    const Tensor head =
        c_.tied_head ? table : top.parameter("head.weight", table.shape(), init::normal(kStddev));
    return named("head", ops::MatMul(false, true)(x, head));
  }

 private:
  int64_t head_size() const { return c_.width / c_.heads; }

  // The layers that write to the residual stream start smaller, as there are 2 * layers of them.
  double residual_stddev() const {
    return kStddev / std::sqrt(2.0 * static_cast<double>(c_.layers));
  }

  // In float64, since float32 cannot tell neighbouring angles apart at long positions.
  void make_angles() {
    const Graph::Scope scope(graph_, "rotary");
    const int64_t half = head_size() / 2;
    const Tensor rates = ops::pow(c_.rope_theta, graph_.arange(half, DType::kFloat64) / -half);
    const Tensor angles = graph_.arange(c_.seq, DType::kFloat64).reshape({c_.seq, 1}) * rates;
    cos_ = ops::cos(angles).astype(DType::kFloat32);
    sin_ = ops::sin(angles).astype(DType::kFloat32);
  }

  Tensor norm(const Layers& layers, const std::string& name, const Tensor& x) const {
    return gpt2_ ? layers.layer_norm(name, x, c_.norm_eps) : layers.rms_norm(name, x, c_.norm_eps);
  }

  Tensor block(const Layers& layers, const Tensor& input) const {
    Tensor normed = norm(layers, "norm1", input);
    const Tensor x = named("residual", input + layers.within("attn", [&](const Layers& inner) {
      return attention(inner, normed);
    }));
    normed = norm(layers, "norm2", x);
    return named("output",
                 x + layers.within("mlp", [&](const Layers& inner) { return mlp(inner, normed); }));
  }

  Tensor attention(const Layers& layers, const Tensor& x) const {
    const auto heads = [&](const Tensor& flat) {
      return flat.reshape({c_.batch, c_.seq, -1, head_size()});
    };
    std::vector<Tensor> qkv;
    if (gpt2_) {
      // The three are a dimension of their own, so that each can be cut by heads.
      const Tensor fused = layers.linear("qkv", x, 3 * c_.width, true, kStddev);
      for (const Tensor& part : ops::split(fused.reshape({c_.batch, c_.seq, 3, c_.width}), 3, 2)) {
        qkv.push_back(heads(part));
      }
    } else {
      const int64_t kv_width = c_.kv_heads * head_size();
      qkv.push_back(
          ops::rotary(heads(layers.linear("q", x, c_.width, false, kStddev)), cos_, sin_));
      qkv.push_back(
          ops::rotary(heads(layers.linear("k", x, kv_width, false, kStddev)), cos_, sin_));
      qkv.push_back(heads(layers.linear("v", x, kv_width, false, kStddev)));
    }
    const Tensor mixed = named("mix", ops::attention(qkv[0], qkv[1], qkv[2], true));
    return layers.linear("out", mixed.reshape(x.shape()), c_.width, gpt2_, residual_stddev());
  }

  Tensor mlp(const Layers& layers, const Tensor& x) const {
    Tensor hidden = layers.linear("up", x, c_.ffn, gpt2_, kStddev);
    if (gpt2_) {
      hidden = named("act", ops::gelu(hidden, "tanh"));
    } else {
      const Tensor gate = named("act", ops::silu(layers.linear("gate", x, c_.ffn, false, kStddev)));
      hidden = named("act_gated", gate * hidden);
    }
    return layers.linear("down", hidden, c_.width, gpt2_, residual_stddev());
  }

  const Config& c_;
  Graph graph_;
  bool gpt2_;
  Tensor cos_;
  Tensor sin_;
};

}  // namespace

LanguageModel build(const Config& config, uint64_t seed) {
  check(config);
  const Graph graph(seed);
  const Tensor tokens = graph.input("tokens", {config.batch, config.seq}, DType::kInt32);
  const Tensor targets = graph.input("targets", tokens.shape(), DType::kInt32);
  const Tensor logits = Builder(config, graph).logits(tokens);
  return {config, graph, logits, named("loss", ops::cross_entropy(logits, targets))};
}

}  // namespace shardwright::models
