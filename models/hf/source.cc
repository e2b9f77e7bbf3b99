#include "models/hf/source.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/files.h"
#include "core/ir.h"
#include "models/hf/names.h"

namespace shardwright::internal::hf {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int64_t kLongestUsualSeq = 2048;

std::string prefix_of(const Source& source) {
  const models::Family family = source.description.config.family;
  return source.weights.contains(key_of(family, "", "norm.weight").name) ? ""
                                                                         : usual_prefix(family);
}

bool is_same(const FileValue& a, const FileValue& b) {
  return a.shape == b.shape && a.dtype == b.dtype &&
         bytes_of(a, MappedFile(a.path)) == bytes_of(b, MappedFile(b.path));
}

// A tied model's table may be stored under either name, or both.
void merge_tied(const Source& source, Weights& weights) {
  const auto head = weights.extract(kHeadKey);
  if (!head) return;
  const Key key = key_of(source.description.config.family, prefix_of(source), "embed.weight");
  const auto [table, is_new] = weights.try_emplace(key.name, head.mapped());
  if (!is_new && !is_same(table->second, head.mapped())) {
    refuse_file(
        source.folder,
        fmt::format("has tie_word_embeddings, but its {} differs from its {}", kHeadKey, key.name));
  }
}

void give_weights(const Source& source, const Graph& graph) {
  const models::Config& config = source.description.config;
  Weights left = source.weights;
  if (config.tied_head) merge_tied(source, left);
  const std::string prefix = prefix_of(source);
  for (const Tensor& parameter : graph.parameters()) {
    const Key key = key_of(config.family, prefix, parameter.name());
    const auto entry = left.extract(key.name);
    if (!entry) refuse_file(source.folder, fmt::format("has no tensor \"{}\"", key.name));
    FileValue value = entry.mapped();
    Shape expected = parameter.shape();
    if (key.transposed) std::ranges::reverse(expected);
    if (value.shape != expected || !is_float(value.dtype)) {
      refuse_file(
          value.path,
          fmt::format("has \"{}\" as {} {}, but config.json makes it floats of shape {}", key.name,
                      to_string(value.dtype), to_string(value.shape), to_string(expected)));
    }
    value.shape = parameter.shape();
    value.transposed = key.transposed;
    give_from_file(*GraphAccess::ir(graph), parameter.name(), std::move(value));
  }
  for (const auto& [key, value] : left) {
    if (!is_derived(key))
      refuse_file(
          value.path,
          fmt::format("has \"{}\", for which the model of its config.json has no place", key));
  }
}

}  // namespace

Source open_source(const fs::path& path, bool only_shapes) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored))
    return {read_config(path, only_shapes, /*bare=*/true), fs::absolute(path).parent_path()};
  if (!is_there(path / "config.json"))
    refuse_file(path, "has no config.json. To start from a run's folder, export it first");
  Source source{read_config(path / "config.json", only_shapes, /*bare=*/false), fs::absolute(path)};
  models::Config& config = source.description.config;
  if (config.family == models::Family::kGpt2) config.positions = config.seq;
  config.seq = std::min(config.seq, kLongestUsualSeq);
  if (only_shapes) return source;
  source.weights = find_weights(path);
  if (source.weights.empty()) refuse_file(path, "has no tensors in its safetensors");
  return source;
}

models::LanguageModel build(const Source& source, const models::Config& config, uint64_t seed) {
  models::LanguageModel model = models::build(config, seed);
  if (!source.weights.empty()) give_weights(source, model.graph);
  GraphAccess::ir(model.graph)->provenance = record_of(source, config);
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
  if (config.family == models::Family::kGpt2)
    record["config"]["n_positions"] = std::max(config.positions, config.seq);
  for (const auto& [key, value] : source.weights) record["dtypes"][key] = to_string(value.dtype);
  return record.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string record_of(const models::Config& config) {
  return config.experts > 0 ? "" : record_of({{config, config_json(config)}, {}}, config);
}

}  // namespace shardwright::internal::hf
