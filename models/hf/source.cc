#include "models/hf/source.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/graph/ir.h"
#include "core/io/files.h"
#include "models/hf/names.h"
#include "models/hf/record.h"

namespace shardwright::internal::hf {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int64_t kLongestDefaultSeq = 2048;
constexpr int64_t kLargestVocab = 1 << 24;
constexpr int64_t kRowsAtOnce = 256;

std::string prefix_of(const Source& source) {
  const models::Family family = source.description.config.family;
  return source.weights.contains(key_of(family, "", "norm.weight").name) ? ""
                                                                         : usual_prefix(family);
}

// By value, since the two may be stored in different types.
bool is_same(const FileValue& a, const FileValue& b) {
  if (a.shape != b.shape) return false;
  if (a.dtype == b.dtype && bytes_of(a, MappedFile(a.path)) == bytes_of(b, MappedFile(b.path)))
    return true;
  if (a.shape.size() != 2) return false;
  for (int64_t row = 0; row < a.shape[0]; row += kRowsAtOnce) {
    const Box box = {{row, std::min(row + kRowsAtOnce, a.shape[0])}, {0, a.shape[1]}};
    if (read_box(a, box).values() != read_box(b, box).values()) return false;
  }
  return true;
}

std::string table_key(const Source& source) {
  return key_of(source.description.config.family, prefix_of(source), "embed.weight").name;
}

void set_setting(Source& source, const char* key, const Json& value) {
  Json settings = Json::parse(source.description.json);
  settings[key] = value;
  source.description.json = settings.dump();
}

// As in `transformers`, a head that is stored with values of its own is not tied.
void untie_if_different(Source& source) {
  const auto head = source.weights.find(kHeadKey);
  const auto table = source.weights.find(table_key(source));
  if (!source.description.config.tied_head || head == source.weights.end() ||
      table == source.weights.end() || is_same(head->second, table->second))
    return;
  source.description.config.tied_head = false;
  set_setting(source, "tie_word_embeddings", false);
}

void adopt_tokenizer(Source& source, const Tokenizer& tokenizer, bool adds_tokens) {
  models::Config& config = source.description.config;
  source.tokenizer = tokenizer;
  config.has_added_tokens = adds_tokens;
  if (tokenizer.size <= config.vocab) return;
  if (tokenizer.size > kLargestVocab) {
    refuse_file(tokenizer.folder / kTokenizerName,
                fmt::format("is past the limit of {} tokens", kLargestVocab));
  }
  config.vocab = tokenizer.size;
  set_setting(source, "vocab_size", config.vocab);
  // A pad token that counted from the end would now be another token.
  if (config.pad_token) set_setting(source, "pad_token_id", *config.pad_token);
}

// Each new row is the mean of the old ones, so a new token's logit is never the largest, and the
// model begins by predicting what it did.
Array grown(const FileValue& table, int64_t rows) {
  const int64_t old_rows = table.shape[0];
  const int64_t width = table.shape[1];
  Array whole(DType::kFloat32, {rows, width});
  std::vector<double> mean(width);
  for (int64_t row = 0; row < old_rows; row += kRowsAtOnce) {
    const Box box = {{row, std::min(row + kRowsAtOnce, old_rows)}, {0, width}};
    const Array part = read_box(table, box).cast(DType::kFloat32);
    whole.assign(box, part);
    const std::vector<float> values = part.values_as<float>();
    for (size_t i = 0; i < values.size(); ++i)
      mean[i % width] += values[i] / static_cast<double>(old_rows);
  }
  // In the file's type, so that a table which stays frozen can be exported in it.
  const Array added = Array::of({1, width}, mean).cast(table.dtype).cast(DType::kFloat32);
  for (int64_t row = old_rows; row < rows; ++row) whole.assign({{row, row + 1}, {0, width}}, added);
  return whole;
}

void give_weights(const Source& source, const Graph& graph) {
  const models::Config& config = source.description.config;
  Weights left = source.weights;
  // A tied model's table may be stored under either name, or both.
  if (config.tied_head && left.contains(kHeadKey))
    left.try_emplace(table_key(source), left.extract(kHeadKey).mapped());
  Ir& ir = *GraphAccess::ir(graph);
  const std::string prefix = prefix_of(source);
  for (const Tensor& parameter : graph.parameters()) {
    const Key key = key_of(config.family, prefix, parameter.name());
    const auto entry = left.extract(key.name);
    if (!entry) {
      refuse_file(source.folder,
                  fmt::format("has no tensor \"{}\"{}", key.name,
                              key.name == kHeadKey ? ", though tie_word_embeddings is false" : ""));
    }
    FileValue value = entry.mapped();
    Shape expected = parameter.shape();
    if (key.transposed) std::ranges::reverse(expected);
    const bool grows = config.vocab > source.stored_vocab &&
                       (parameter.name() == "embed.weight" || parameter.name() == "head.weight");
    if (grows) expected[0] = source.stored_vocab;
    if (value.shape != expected || !is_float(value.dtype)) {
      refuse_file(
          value.path,
          fmt::format("has \"{}\" as {} {}, but config.json makes it floats of shape {}", key.name,
                      to_string(value.dtype), to_string(value.shape), to_string(expected)));
    }
    if (!grows) value.shape = parameter.shape();
    value.transposed = key.transposed;
    give_from_file(ir, parameter.name(), value);
    if (!grows) continue;
    // No file holds the grown table, so the workers are sent it.
    ir.files.erase(parameter.name());
    ir.arrays[parameter.name()] = std::make_shared<const Array>(grown(value, config.vocab));
  }
  for (const auto& [key, value] : left) {
    if (!is_derived(key))
      refuse_file(
          value.path,
          fmt::format("has \"{}\", for which the model of its config.json has no place", key));
  }
}

// That of the largest tensor, or else the one that the config names.
DType stored_type_of(const Source& source) {
  const auto largest = std::ranges::max_element(
      source.weights, {}, [](const auto& entry) { return element_count(entry.second.shape); });
  if (largest != source.weights.end()) return largest->second.dtype;
  const Json config = Json::parse(source.description.json);
  const Json named = config.value("dtype", config.value("torch_dtype", Json()));
  if (named == "bfloat16") return DType::kBFloat16;
  return named == "float16" ? DType::kFloat16 : DType::kFloat32;
}

Source open_folder(const fs::path& path, bool only_shapes, const std::string& earlier) {
  if (!is_there(path / "config.json"))
    refuse_file(path, "has no config.json. To start from a run's folder, export it first");
  Source source{read_config(path / "config.json", only_shapes, /*bare=*/false, earlier),
                fs::absolute(path)};
  models::Config& config = source.description.config;
  if (config.family == models::Family::kGpt2) config.positions = config.seq;
  config.seq = std::min(config.seq, kLongestDefaultSeq);
  try {
    source.weights = find_weights(path);
    if (source.weights.empty()) refuse_file(path, "has no tensors in its safetensors");
    untie_if_different(source);
  } catch (const ValueError&) {
    if (!only_shapes) throw;
  }
  if (!only_shapes) return source;
  source.stored_type = stored_type_of(source);
  source.weights.clear();
  return source;
}

}  // namespace

Source open_source(const fs::path& path, bool only_shapes, const std::string& earlier) {
  std::error_code ignored;
  Source source = fs::is_directory(path, ignored)
                      ? open_folder(path, only_shapes, earlier)
                      : Source{read_config(path, only_shapes, /*bare=*/true, earlier),
                               fs::absolute(path).parent_path()};
  source.stored_vocab = source.description.config.vocab;
  if (const ModelOrigin origin = origin_in(earlier); origin.tokenizer)
    adopt_tokenizer(source, *origin.tokenizer, origin.has_added_tokens);
  return source;
}

void use_tokenizer(Source& source, const fs::path& folder) {
  const std::optional<Vocabulary> given = Vocabulary::in(folder);
  if (!given) refuse_file(folder, "is not a folder with a tokenizer.json");
  const std::optional<Vocabulary> own = Vocabulary::in(source.folder);
  if (own && given->hash(own->size()) != own->hash(own->size())) {
    refuse_file(folder / kTokenizerName,
                fmt::format("does not begin with the tokens of the model's \"{}\". Tokens can only "
                            "be added after those",
                            (source.folder / kTokenizerName).string()));
  }
  // A table may have spare rows, which were not trained either.
  const int64_t known = std::min(source.stored_vocab, own ? own->size() : INT64_MAX);
  adopt_tokenizer(source, {fs::absolute(folder), given->size(), given->hash(given->size())},
                  given->size() > known);
}

models::LanguageModel build(const Source& source, const models::Config& config, uint64_t seed) {
  if (config.pad_token >= config.vocab) {
    refuse_file(source.folder / "config.json",
                fmt::format("contradicts itself: it has pad_token_id = {}, but vocab_size = {}",
                            config.pad_token.value_or(0), config.vocab));
  }
  models::LanguageModel model = models::build(config, seed);
  if (!source.weights.empty()) give_weights(source, model.graph);
  Ir& ir = *GraphAccess::ir(model.graph);
  if (source.stored_type) {
    for (const Tensor& parameter : model.graph.parameters())
      ir.stored_types[parameter.name()] = *source.stored_type;
  }
  ir.provenance = record_of(source, config);
  return model;
}

models::LanguageModel build_preset(const models::Config& config, uint64_t seed) {
  models::LanguageModel model = models::build(config, seed);
  GraphAccess::ir(model.graph)->provenance = record_of(config);
  return model;
}

void set_dropout(models::Config& config, double p) {
  if (!(p >= 0 && p < 1)) throw ValueError(fmt::format("dropout is from 0 to below 1, not {}", p));
  config.attention_dropout = p;
  if (config.family == models::Family::kGpt2)
    config.embedding_dropout = config.residual_dropout = p;
}

std::string record_of(const Source& source, const models::Config& config) {
  Json record = {{"version", kRecordVersion},
                 {"config", Json::parse(source.description.json)},
                 {"folder", source.folder.string()},
                 {"prefix", prefix_of(source)},
                 {"dtypes", Json::object()}};
  if (!source.name.empty()) record["name"] = source.name;
  if (!source.revision.empty()) record["revision"] = source.revision;
  if (source.tokenizer) {
    record["tokenizer"] = json_of(*source.tokenizer);
    record["tokenizer"]["adds_tokens"] = config.has_added_tokens;
  }
  if (config.family == models::Family::kGpt2) {
    record["config"].erase("max_position_embeddings");  // It is another name for the same.
    record["config"]["n_positions"] = std::max(config.positions, config.seq);
  }
  for (const auto& [key, value] : source.weights) record["dtypes"][key] = to_string(value.dtype);
  return record.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string record_of(const models::Config& config) {
  return config.experts > 0 ? "" : record_of({{config, config_json(config)}, {}}, config);
}

}  // namespace shardwright::internal::hf
