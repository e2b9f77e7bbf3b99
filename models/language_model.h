// Decoder-only language models, written with the public API.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/graph/graph.h"

namespace shardwright::models {

enum class Family : uint8_t {
  kGpt2,   // Learned positions, LayerNorm, biases, tanh GELU.
  kLlama,  // Rotary positions, RMSNorm, SwiGLU, no biases.
};

struct Config {
  Family family = Family::kGpt2;
  int64_t layers = 0;
  int64_t width = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t ffn = 0;
  int64_t vocab = 0;
  bool tied_head = true;
  int64_t seq = 0;
  int64_t batch = 0;
  double rope_theta = 500000;
  double norm_eps = 1e-5;
  // With experts, each MLP of a Llama is so many, of which a token uses `top_k`. One takes at most
  // `capacity_factor` times an even share of a sequence. The loss gains `balance_weight` times the
  // mean balancing loss of the layers.
  int64_t experts = 0;
  int64_t top_k = 2;
  double capacity_factor = 1.25;
  double balance_weight = 0.01;
  int64_t positions = 0;  // Rows of a GPT-2's table of positions; 0 for `seq`.
  // The rest are a Llama's.
  int64_t head_size = 0;  // 0 for width / heads.
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;  // An RMSNorm over each head of the queries and the keys.
  // Rotations are `rope_factor` times slower. If the two periods are given, in tokens, then those
  // quicker than the first are kept, and those between the two are blended, as in Llama 3.
  double rope_factor = 1;
  double rope_kept_period = 0;
  double rope_slowed_period = 0;
  // For each layer, the most keys that a query sees, or 0 for all. Empty if none has a window.
  std::vector<int64_t> windows = {};
  // Whether a sequence may hold several documents, which then do not attend to each other.
  bool packed = false;
  // Of the embeddings, the attention weights, and what each layer adds to the residual stream.
  double embedding_dropout = 0;
  double attention_dropout = 0;
  double residual_dropout = 0;
  // Look-ups of this token give its row of the embeddings no gradient, as with PyTorch's
  // `padding_idx`. A tied head still does.
  std::optional<int64_t> pad_token = std::nullopt;
  // Whether the vocabulary has tokens that the weights were never trained on. LoRA then always
  // adapts the embeddings and the head, which could otherwise not learn them.
  bool has_added_tokens = false;
};

// Its inputs are "tokens" and "targets", int32 [batch, seq]. A target of -100 is ignored. A packed
// one also has "positions": each token's place in its document, from 0 at the start of a sequence.
struct LanguageModel {
  Config config;
  Graph graph;
  Tensor logits;
  Tensor loss;
};

std::vector<std::string> preset_names();

// Letter case does not matter. An unknown name is a ValueError that lists the known ones.
Config preset(std::string_view name);

LanguageModel build(const Config& config, uint64_t seed = 0);

}  // namespace shardwright::models
