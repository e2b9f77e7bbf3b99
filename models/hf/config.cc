#include "models/hf/config.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/files.h"

namespace shardwright::internal::hf {
namespace {

using Json = nlohmann::json;

constexpr size_t kMostConfigBytes = 1 << 20;
constexpr int kMostDepth = 32;
constexpr int64_t kLargestSize = 1 << 24;
constexpr int64_t kUsualBatch = 8;
constexpr int64_t kLongestUsualSeq = 8192;

class Settings {
 public:
  Settings(const std::filesystem::path& path, Json json, bool only_shapes)
      : path_(path), json_(std::move(json)), only_shapes_(only_shapes) {}

  bool has(const char* key) const { return json_.contains(key) && !json_[key].is_null(); }
  const Json& json() const { return json_; }

  template <typename Value>
  Value get(const char* key, Value usual) const {
    if (!has(key)) return usual;
    try {
      return json_[key].get<Value>();
    } catch (const Json::exception& error) {
      refuse_file(path_, fmt::format("has a bad {}: {}", key, error.what()));
    }
  }

  Settings within(const char* key) const {
    return {path_, get(key, Json::object_t()), only_shapes_};
  }

  // With no `usual`, these two must be there.
  int64_t size(const char* key, int64_t usual = 0) const {
    const double value = get(key, static_cast<double>(usual));
    if (value < 1 || value > kLargestSize || value != std::floor(value))
      refuse_file(path_,
                  fmt::format("needs {} to be a whole number from 1 to {}", key, kLargestSize));
    return static_cast<int64_t>(value);
  }

  double positive(const char* key, double usual = 0) const {
    const double value = get(key, usual);
    if (value <= 0) refuse_file(path_, fmt::format("needs {} to be above 0", key));
    return value;
  }

  double probability(const char* key, double usual) const {
    const double value = get(key, usual);
    if (value < 0 || value >= 1)
      refuse_file(path_, fmt::format("needs {} to be from 0 to below 1", key));
    return value;
  }

  // The first is what its absence means.
  void require(const char* key, const std::vector<Json>& known) const {
    const Json value = get(key, known[0]);
    if (only_shapes_ || std::ranges::find(known, value) != known.end()) return;
    refuse_file(path_,
                fmt::format("has {} = {:.80}, and Shardwright has only {}", key, value.dump(),
                            known.size() == 1 ? known[0].dump() : Json(known).dump()));
  }

 private:
  const std::filesystem::path& path_;
  Json json_;
  bool only_shapes_;
};

Description gpt2(const Settings& file) {
  file.require("activation_function", {"gelu_new", "gelu_pytorch_tanh"});
  file.require("scale_attn_weights", {true});
  file.require("scale_attn_by_inverse_layer_idx", {false});
  file.require("add_cross_attention", {false});
  const int64_t width = file.size("n_embd");
  Description model{{.family = models::Family::kGpt2,
                     .layers = file.size("n_layer"),
                     .width = width,
                     .heads = file.size("n_head"),
                     .kv_heads = file.size("n_head"),
                     .ffn = file.size("n_inner", 4 * width),
                     .vocab = file.size("vocab_size"),
                     .tied_head = file.get("tie_word_embeddings", true),
                     .seq = file.size("n_positions", 1024),
                     .batch = kUsualBatch,
                     .norm_eps = file.positive("layer_norm_epsilon", 1e-5)},
                    {}};
  model.config.embedding_dropout = file.probability("embd_pdrop", 0.1);
  model.config.attention_dropout = file.probability("attn_pdrop", 0.1);
  model.config.residual_dropout = file.probability("resid_pdrop", 0.1);
  return model;
}

// Version 5 keeps in `rope_parameters` what version 4 has in `rope_scaling` and beside it.
void read_rotary(const Settings& file, models::Config& config) {
  const Settings rope = file.within(file.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  config.rope_theta = rope.positive(
      "rope_theta",
      file.within("rope_parameters").positive("rope_theta", file.positive("rope_theta", 1e4)));
  file.require("partial_rotary_factor", {1});
  rope.require("partial_rotary_factor", {1});
  const char* key = rope.has("rope_type") ? "rope_type" : "type";
  rope.require(key, {"default", "linear", "llama3"});
  const auto type = rope.get<std::string>(key, "default");
  if (type == "linear" || type == "llama3") config.rope_factor = rope.positive("factor");
  if (type != "llama3") return;
  const auto trained = static_cast<double>(rope.size("original_max_position_embeddings"));
  config.rope_kept_period = trained / rope.positive("high_freq_factor");
  config.rope_slowed_period = trained / rope.positive("low_freq_factor");
}

// `kv_heads` is what its absence means, or 0 for as many as there are heads.
Description like_llama(const Settings& file, int64_t kv_heads, int64_t head_size = 0) {
  file.require("hidden_act", {"silu", "swish"});
  const int64_t width = file.size("hidden_size");
  const int64_t heads = file.size("num_attention_heads");
  if (kv_heads == 0 || file.json().contains("num_key_value_heads")) kv_heads = heads;
  Description model{{.family = models::Family::kLlama,
                     .layers = file.size("num_hidden_layers"),
                     .width = width,
                     .heads = heads,
                     .kv_heads = file.size("num_key_value_heads", kv_heads),
                     .ffn = file.size("intermediate_size"),
                     .vocab = file.size("vocab_size"),
                     .tied_head = file.get("tie_word_embeddings", false),
                     .seq = std::min(file.size("max_position_embeddings", 2048), kLongestUsualSeq),
                     .batch = kUsualBatch,
                     .norm_eps = file.positive("rms_norm_eps", 1e-6),
                     .head_size = file.has("head_dim") ? file.size("head_dim") : head_size},
                    {}};
  read_rotary(file, model.config);
  model.config.attention_dropout = file.probability("attention_dropout", 0);
  return model;
}

Description llama(const Settings& file) {
  Description model = like_llama(file, 0);
  model.config.qkv_bias = model.config.out_bias = file.get("attention_bias", false);
  model.config.mlp_bias = file.get("mlp_bias", false);
  return model;
}

// For the layers from `first` on. One that is not named is 4,096, and one that is null is none.
void read_windows(const Settings& file, int64_t first, models::Config& config) {
  if (file.json().contains("sliding_window") && !file.has("sliding_window")) return;
  const int64_t window = file.size("sliding_window", 4096);
  for (int64_t layer = 0; layer < config.layers; ++layer)
    config.windows.push_back(layer < first ? 0 : window);
  config.seq = std::min(config.seq, window);
}

void read_qwen_windows(const Settings& file, models::Config& config) {
  if (!file.get("use_sliding_window", false)) return;
  const auto types = file.get("layer_types", std::vector<std::string>());
  read_windows(file, types.empty() ? file.get<int64_t>("max_window_layers", 28) : 0, config);
  for (size_t layer = 0; layer < std::min(types.size(), config.windows.size()); ++layer) {
    if (types[layer] != "sliding_attention") config.windows[layer] = 0;
  }
}

Description mistral(const Settings& file) {
  Description model = like_llama(file, 8);
  read_windows(file, 0, model.config);
  return model;
}

Description qwen2(const Settings& file) {
  Description model = like_llama(file, 32);
  model.config.qkv_bias = true;
  read_qwen_windows(file, model.config);
  return model;
}

Description qwen3(const Settings& file) {
  Description model = like_llama(file, 32, 128);
  model.config.qkv_bias = model.config.out_bias = file.get("attention_bias", false);
  model.config.qk_norm = true;
  read_qwen_windows(file, model.config);
  return model;
}

}  // namespace

Json read_json(const std::filesystem::path& path, size_t most_bytes) {
  const MappedFile file(path);
  if (file.bytes().size() > most_bytes)
    refuse_file(path, fmt::format("is past the limit of {} MiB", most_bytes >> 20));
  Json json;
  try {
    json = Json::parse(file.bytes(), [&](int depth, Json::parse_event_t, Json&) {
      if (depth > kMostDepth)
        refuse_file(path, fmt::format("is nested more than {} deep", kMostDepth));
      return true;
    });
  } catch (const Json::exception& error) {
    refuse_file(path, fmt::format("is not JSON: {:.200}", error.what()));
  }
  if (!json.is_object()) refuse_file(path, "is not a JSON object");
  return json;
}

Description read_config(const std::filesystem::path& path, bool only_shapes, bool bare) {
  static const std::map<std::string, Description (*)(const Settings&)> kFamilies = {
      {"gpt2", gpt2}, {"llama", llama}, {"mistral", mistral}, {"qwen2", qwen2}, {"qwen3", qwen3}};
  Json json = read_json(path, kMostConfigBytes);
  if (bare && json["model_type"] == "gpt2") {
    for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) json.emplace(key, 0.0);
  }
  const Settings file(path, std::move(json), only_shapes);
  const auto type = file.get<std::string>("model_type", "");
  const auto family = kFamilies.find(type);
  if (family == kFamilies.end()) {
    refuse_file(
        path,
        fmt::format(
            "has the model_type \"{:.40}\", and it must be gpt2, llama, mistral, qwen2 or qwen3",
            type));
  }
  file.require("quantization_config", {Json()});
  file.require("is_causal", {true});
  Description model = family->second(file);
  model.json = file.json().dump();
  return model;
}

std::string config_json(const models::Config& c) {
  Json json = {{"vocab_size", c.vocab},
               {"tie_word_embeddings", c.tied_head},
               {"bos_token_id", nullptr},
               {"eos_token_id", nullptr}};
  if (c.family == models::Family::kGpt2) {
    json.update({{"model_type", "gpt2"},
                 {"architectures", {"GPT2LMHeadModel"}},
                 {"n_layer", c.layers},
                 {"n_embd", c.width},
                 {"n_head", c.heads},
                 {"n_inner", c.ffn},
                 {"n_positions", c.seq},
                 {"layer_norm_epsilon", c.norm_eps},
                 {"attn_pdrop", 0.0},
                 {"embd_pdrop", 0.0},
                 {"resid_pdrop", 0.0}});
  } else {
    json.update({{"model_type", "llama"},
                 {"architectures", {"LlamaForCausalLM"}},
                 {"num_hidden_layers", c.layers},
                 {"hidden_size", c.width},
                 {"num_attention_heads", c.heads},
                 {"num_key_value_heads", c.kv_heads},
                 {"intermediate_size", c.ffn},
                 {"max_position_embeddings", c.seq},
                 {"rope_theta", c.rope_theta},
                 {"rms_norm_eps", c.norm_eps}});
  }
  return json.dump();
}

}  // namespace shardwright::internal::hf
