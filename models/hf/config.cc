#include "models/hf/config.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/io/files.h"
#include "models/hf/record.h"
#include "models/hf/settings.h"

namespace shardwright::internal::hf {
namespace {

using Json = nlohmann::json;

constexpr size_t kMostConfigBytes = 1 << 20;
constexpr int kMostDepth = 32;
constexpr int64_t kUsualBatch = 8;
constexpr int64_t kLongestUsualSeq = 8192;

// `transformers` knows some of GPT-2's sizes by two names. This gives the one that the file has.
const char* either(const Settings& file, const char* key, const char* alias) {
  if (!file.has(alias)) return key;
  if (file.has(key) && file.size(key) != file.size(alias))
    file.refuse_both(file.show(key), file.show(alias));
  return alias;
}

Description gpt2(const Settings& file) {
  file.require("activation_function", {"gelu_new", "gelu_pytorch_tanh"});
  file.require("scale_attn_weights", {true});
  file.require("scale_attn_by_inverse_layer_idx", {false});
  file.require("add_cross_attention", {false});
  const int64_t width = file.size(either(file, "n_embd", "hidden_size"));
  const int64_t heads = file.size(either(file, "n_head", "num_attention_heads"));
  Description model{{.family = models::Family::kGpt2,
                     .layers = file.size(either(file, "n_layer", "num_hidden_layers")),
                     .width = width,
                     .heads = heads,
                     .kv_heads = heads,
                     .ffn = file.size("n_inner", 4 * width),
                     .vocab = file.size("vocab_size"),
                     .tied_head = file.get("tie_word_embeddings", true),
                     .seq = file.size(either(file, "n_positions", "max_position_embeddings"), 1024),
                     .batch = kUsualBatch,
                     .norm_eps = file.positive("layer_norm_epsilon", 1e-5)},
                    {}};
  model.config.embedding_dropout = file.probability("embd_pdrop", 0.1);
  model.config.attention_dropout = file.probability("attn_pdrop", 0.1);
  model.config.residual_dropout = file.probability("resid_pdrop", 0.1);
  return model;
}

struct Rotary {
  double theta = 0;
  double factor = 1;
  double kept_period = 0;
  double slowed_period = 0;

  bool operator==(const Rotary&) const = default;
};

// What `transformers` takes for a max_position_embeddings that is left out.
double usual_positions(const Settings& file) {
  const auto type = file.get<std::string>("model_type", "");
  return type == "llama" ? 2048 : type.starts_with("qwen") ? 32768 : 131072;
}

// What the rotations are if the object named `block` decides. Some of its settings may also stand
// beside it.
Rotary rotary_by(const Settings& file, const char* block) {
  const Settings rope = file.within(block);
  if (std::ranges::any_of(rope.json(), [](const Json& each) { return each.is_object(); }))
    file.refuse(fmt::format("has {} for each type of layer, which its model_type lacks", block));
  const auto shared = [&](const char* key, double usual) {
    if (file.has(key) && rope.has(key) && file.positive(key) != rope.positive(key))
      file.refuse_both(file.show(key), fmt::format("{} in {}", rope.show(key), block));
    return rope.positive(key, file.positive(key, usual));
  };
  Rotary rotary = {.theta = shared("rope_theta", 1e4)};
  rope.require("partial_rotary_factor", {1});
  const char* key = rope.has("rope_type") ? "rope_type" : "type";
  const auto type = rope.get<std::string>(key, "default");
  if (rope.get("type", type) != type)
    file.refuse_both(rope.show("rope_type"), fmt::format("{} in {}", rope.show("type"), block));
  rope.require(key, {"default", "linear", "llama3"});
  if (type == "linear" || type == "llama3") rotary.factor = rope.positive("factor");
  if (type != "llama3") return rotary;
  const double trained = shared("original_max_position_embeddings",
                                file.positive("max_position_embeddings", usual_positions(file)));
  rotary.kept_period = trained / rope.positive("high_freq_factor");
  rotary.slowed_period = trained / rope.positive("low_freq_factor");
  return rotary;
}

// Version 5 keeps in `rope_parameters` what version 4 has in `rope_scaling` and beside it. Given
// both, `transformers` drops all of `rope_parameters`, even a theta that the other lacks.
void read_rotary(const Settings& file, models::Config& config) {
  file.require("partial_rotary_factor", {1});
  const auto has_block = [&](const char* block) { return !file.within(block).json().empty(); };
  const Rotary rotary =
      rotary_by(file, has_block("rope_scaling") ? "rope_scaling" : "rope_parameters");
  if (has_block("rope_parameters") && rotary != rotary_by(file, "rope_parameters"))
    file.refuse_both(file.show("rope_parameters"), file.show("rope_scaling"));
  config.rope_theta = rotary.theta;
  config.rope_factor = rotary.factor;
  config.rope_kept_period = rotary.kept_period;
  config.rope_slowed_period = rotary.slowed_period;
}

// A negative one counts from the end, as PyTorch's `padding_idx` does. One past the end is refused
// only when the model is built, since it may be among the tokens that are added.
std::optional<int64_t> pad_token_of(const Settings& file, int64_t vocab) {
  if (!file.has("pad_token_id")) return std::nullopt;
  if (!file.json().at("pad_token_id").is_number_integer())
    file.refuse("needs pad_token_id to be a whole number");
  const auto token = file.get<int64_t>("pad_token_id", 0);
  if (token < -vocab) file.refuse_both(file.show("pad_token_id"), file.show("vocab_size"));
  return token < 0 ? token + vocab : token;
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
  model.config.pad_token = pad_token_of(file, model.config.vocab);
  model.config.attention_dropout = file.probability("attention_dropout", 0);
  return model;
}

// The layers that have the window are those that `layer_types` names, or else those from `first`
// on. `windows_off` is the setting by which the model has no window at all, if there is one.
void read_windows(const Settings& file, int64_t first, const char* windows_off,
                  models::Config& config) {
  // A window that is not named is 4,096, and one that is null is none.
  if (windows_off == nullptr && file.json().contains("sliding_window") &&
      !file.has("sliding_window"))
    windows_off = "sliding_window";
  const auto types = file.get("layer_types", std::vector<std::string>());
  if (file.has("layer_types") && std::ssize(types) != config.layers)
    file.refuse_both(fmt::format("{} layer_types", types.size()), file.show("num_hidden_layers"));
  for (const std::string& type : types) {
    if (type != "sliding_attention" && type != "full_attention" && type != "attention") {
      file.refuse(
          fmt::format("has \"{:.40}\" in layer_types, and Shardwright has only full_attention and "
                      "sliding_attention",
                      type));
    }
    if (type == "sliding_attention" && windows_off != nullptr)
      file.refuse_both("sliding_attention in layer_types", file.show(windows_off));
  }
  if (windows_off != nullptr) return;
  const int64_t window = file.size("sliding_window", 4096);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const bool slides = types.empty() ? layer >= first : types[layer] == "sliding_attention";
    config.windows.push_back(slides ? window : 0);
  }
  config.seq = std::min(config.seq, window);
}

void read_qwen_windows(const Settings& file, models::Config& config) {
  read_windows(file, file.get<int64_t>("max_window_layers", 28),
               file.get("use_sliding_window", false) ? nullptr : "use_sliding_window", config);
}

Description llama(const Settings& file) {
  Description model = like_llama(file, 0);
  model.config.qkv_bias = model.config.out_bias = file.get("attention_bias", false);
  model.config.mlp_bias = file.get("mlp_bias", false);
  read_windows(file, 0, "model_type", model.config);
  return model;
}

Description mistral(const Settings& file) {
  Description model = like_llama(file, 8);
  read_windows(file, 0, nullptr, model.config);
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

Description read_config(const std::filesystem::path& path, bool only_shapes, bool bare,
                        const std::string& earlier) {
  // `transformers` loads a Mistral that has layer_types as a Ministral, and saves it as one.
  static const std::map<std::string, Description (*)(const Settings&)> kFamilies = {
      {"gpt2", gpt2},         {"llama", llama}, {"mistral", mistral},
      {"ministral", mistral}, {"qwen2", qwen2}, {"qwen3", qwen3}};
  Json json = config_to_continue(read_json(path, kMostConfigBytes), earlier);
  if (bare && json["model_type"] == "gpt2") {
    for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) json.emplace(key, 0.0);
  }
  const Settings file(path, std::move(json), only_shapes);
  const auto type = file.get<std::string>("model_type", "");
  const auto family = kFamilies.find(type);
  if (family == kFamilies.end()) {
    refuse_file(path, fmt::format("has the model_type \"{:.40}\", and it must be gpt2, llama, "
                                  "mistral, ministral, qwen2 or qwen3",
                                  type));
  }
  file.require("quantization_config", {Json()});
  file.require("is_causal", {true});
  file.require("per_layer_config", {Json(), Json::object()});
  Description model = family->second(file);
  Json settings = file.json();
  // `transformers` cannot load a Ministral whose head_dim is left out.
  const bool is_ministral =
      type == "ministral" || (type == "mistral" && settings.contains("layer_types"));
  if (is_ministral && !file.has("head_dim"))
    settings["head_dim"] = model.config.width / model.config.heads;
  model.json = settings.dump();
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
