#include "models/hf/export.h"

#include <absl/cleanup/cleanup.h>
#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/io/safetensors.h"
#include "models/hf/adapter.h"
#include "models/hf/names.h"
#include "models/hf/record.h"
#include "models/hf/source.h"
#include "models/hf/text_files.h"

namespace shardwright::internal::hf {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

struct Exported {
  std::string key;
  DType dtype;
  std::function<Array()> read;
  bool may_widen = false;  // Whether it is written in float32 if `dtype` would round it.
};

DType type_named(const std::string& name) {
  for (DType each : {DType::kFloat16, DType::kBFloat16, DType::kFloat64}) {
    if (to_string(each) == name) return each;
  }
  return DType::kFloat32;
}

// The source's masks and tables, if its folder is still there.
void add_derived(const Json& record, std::vector<Exported>& tensors) {
  const auto keys = record.at("dtypes").get<std::map<std::string, std::string>>();
  if (std::ranges::none_of(keys, [](const auto& entry) { return is_derived(entry.first); })) return;
  Weights weights;
  try {
    weights = find_weights(record.at("folder").get<std::string>());
  } catch (const ValueError&) {
    return;  // No reader needs them.
  }
  for (const auto& [key, value] : weights) {
    if (!is_derived(key) || !keys.contains(key)) continue;
    tensors.push_back({key, value.dtype, [value = value] {
                         const MappedFile file(value.path);
                         const std::string_view bytes = bytes_of(value, file);
                         return Array::from_bytes(value.dtype, value.shape,
                                                  std::as_bytes(std::span(bytes)));
                       }});
  }
}

models::Family family_of(const Json& record) {
  return record.at("config").at("model_type") == "gpt2" ? models::Family::kGpt2
                                                        : models::Family::kLlama;
}

using Read = std::function<Array(const std::string&)>;

bool has(const std::vector<std::string>& parameters, const std::string& name) {
  return std::ranges::find(parameters, name) != parameters.end();
}

// By default it has the type in which `key` was imported, if that holds its values.
Exported in_its_type(const Json& record, const std::string& key, std::optional<DType> dtype,
                     std::function<Array()> read) {
  const DType imported = type_named(record.at("dtypes").value(key, ""));
  return {key, dtype.value_or(imported), std::move(read),
          !dtype && size_of(imported) < size_of(DType::kFloat32)};
}

std::vector<Exported> list_adapters(const Json& record, const std::vector<std::string>& parameters,
                                    const Read& read, std::optional<DType> dtype) {
  if (!record.contains("lora"))
    throw ValueError("the model was trained without LoRA, so it has no adapter to export");
  if (record.at("dtypes").empty())
    throw ValueError("the model began with random weights, which an adapter would leave behind");
  std::vector<Exported> tensors;
  for (const std::string& name : parameters) {
    if (!is_adapter(name)) continue;
    tensors.push_back({adapter_key(family_of(record), name), dtype.value_or(DType::kFloat32),
                       [&read, name] { return transposed(read(name)); }});
  }
  // The base model lacks the rows of added tokens, so `peft` keeps the tables beside the adapters.
  if (!record.contains("tokenizer") || record.at("tokenizer").at("adds_tokens") == false)
    return tensors;
  for (const std::string layer : {"embed", "head"}) {
    const std::string name =
        has(parameters, layer + ".weight") ? layer + ".weight" : "embed.weight";
    tensors.push_back(in_its_type(record, key_of(family_of(record), record.at("prefix"), name).name,
                                  dtype, [&read, name] { return read(name); }));
    tensors.back().key = base_layer_key(family_of(record), layer);
  }
  return tensors;
}

// Whether the head and the embeddings are one table even with their adapters merged.
bool is_tied(const std::vector<std::string>& parameters) {
  return !has(parameters, "head.weight") && !has(parameters, "head.lora_a") &&
         !has(parameters, "embed.lora_a");
}

Array read_merged(const Json& record, const std::vector<std::string>& parameters, const Read& read,
                  const std::string& name) {
  const bool is_head = name == "head.weight";
  Array weight = read(is_head && !has(parameters, name) ? "embed.weight" : name);
  const std::string a = layer_of(name).append(kLoraA);
  const std::string b = layer_of(name).append(kLoraB);
  if (!name.ends_with(".weight") || !has(parameters, a)) return weight;
  const Json& lora = record.at("lora");
  const double scale = lora.at("alpha").get<double>() / lora.at("rank").get<double>();
  // The head alone is stored as [outputs, inputs].
  return is_head ? merged(weight, transposed(read(b)), transposed(read(a)), scale)
                 : merged(weight, read(a), read(b), scale);
}

std::vector<Exported> list_tensors(const Json& record, const std::vector<std::string>& parameters,
                                   const Read& read, std::optional<DType> dtype) {
  const Json& dtypes = record.at("dtypes");
  std::vector<Exported> tensors;
  const auto add = [&](const std::string& name, const Key& key) {
    tensors.push_back(in_its_type(record, key.name, dtype, [&, name, key] {
      Array value = read_merged(record, parameters, read, name);
      return key.transposed ? transposed(value) : std::move(value);
    }));
  };
  const bool tied = is_tied(parameters);
  for (const std::string& name : parameters) {
    if (is_adapter(name)) continue;
    const Key key = key_of(family_of(record), record.at("prefix"), name);
    // A tied table goes under the name or names that it came with.
    const bool is_also_head = tied && name == "embed.weight" && dtypes.contains(kHeadKey);
    if (is_also_head) add(name, {kHeadKey});
    if (!is_also_head || dtypes.contains(key.name)) add(name, key);
  }
  if (!tied && !has(parameters, "head.weight")) add("head.weight", {kHeadKey});
  add_derived(record, tensors);
  return tensors;
}

// Calls `take` with each tensor in its final type, the widest first, which keeps them all aligned.
// A tensor that may widen is read in float32's turn. If it need not, it waits for its own type's.
void for_each_array(const std::vector<Exported>& tensors,
                    const std::function<void(const std::string&, const Array&)>& take) {
  std::multimap<int64_t, Exported, std::greater<>> waiting;
  for (const Exported& each : tensors)
    waiting.emplace(size_of(each.may_widen ? DType::kFloat32 : each.dtype), each);
  while (!waiting.empty()) {
    Exported tensor = std::move(waiting.extract(waiting.begin()).mapped());
    Array array = tensor.read();
    if (std::exchange(tensor.may_widen, false)) {
      if (array.cast(tensor.dtype).cast(array.dtype()) == array) {
        waiting.emplace(size_of(tensor.dtype), tensor);
        continue;
      }
      tensor.dtype = DType::kFloat32;
    }
    if (array.dtype() != tensor.dtype) array = array.cast(tensor.dtype);
    take(tensor.key, array);
  }
}

// Returns the types that the parameters were written in.
std::set<DType> write_weights(const std::vector<Exported>& tensors, const fs::path& folder,
                              int64_t shard_bytes) {
  constexpr int64_t kEntryBytes = 160;  // Beside its key.
  int64_t header_bytes = kEntryBytes;
  for (const Exported& tensor : tensors) header_bytes += kEntryBytes + std::ssize(tensor.key);
  std::optional<SafetensorsWriter> file;
  std::map<std::string, int> places;
  std::set<DType> types;
  int shards = 0;
  int64_t total = 0;
  for_each_array(tensors, [&](const std::string& key, const Array& array) {
    if (!file || file->bytes() + std::ssize(array.bytes()) > shard_bytes) {
      if (file) file->finish();
      file.emplace(folder / std::to_string(++shards), header_bytes, R"({"format":"pt"})");
    }
    if (!file->try_add(key, array))
      throw Error(fmt::format("\"{}\" does not fit its file's header", key));
    places[key] = shards;
    total += std::ssize(array.bytes());
    if (!is_derived(key)) types.insert(array.dtype());
  });
  if (file) file->finish();
  if (shards == 1) {
    move_file(folder / "1", folder / kWeightsName);
    return types;
  }
  const auto name_of = [&](int shard) {
    return fmt::format("model-{:05}-of-{:05}.safetensors", shard, shards);
  };
  for (int shard = 1; shard <= shards; ++shard)
    move_file(folder / std::to_string(shard), folder / name_of(shard));
  Json index = {{"metadata", {{"total_size", total}}}};
  for (const auto& [key, shard] : places) index["weight_map"][key] = name_of(shard);
  write_atomically(folder / kIndexName, index.dump(2) + "\n");
  return types;
}

// `transformers` casts every tensor to the type that the config names, so that must hold them all.
void name_type(const std::set<DType>& written, bool was_asked_for, Json& config) {
  const DType needed = written.size() == 1                 ? *written.begin()
                       : written.contains(DType::kFloat64) ? DType::kFloat64
                                                           : DType::kFloat32;
  const auto holds_all = [&](const Json& type) {
    return type == to_string(needed) ||
           (type == "float32" && needed != DType::kFloat64 && !was_asked_for);
  };
  // Version 5 reads the first of these, and version 4 the second.
  std::vector<Json> named;
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) named.push_back(config.at(key));
  }
  if (named.empty() || !std::ranges::all_of(named, holds_all))
    config["dtype"] = config["torch_dtype"] = to_string(needed);
}

void write_model(const Json& record, Json config, const std::vector<std::string>& parameters,
                 const Read& read, const fs::path& folder, const ExportOptions& options) {
  name_type(write_weights(list_tensors(record, parameters, read, options.dtype), folder,
                          options.shard_bytes),
            options.dtype.has_value(), config);
  if (!is_tied(parameters)) config["tie_word_embeddings"] = false;
  write_atomically(folder / "config.json", config.dump(2) + "\n");
}

void write_adapter(const Json& record, const std::vector<std::string>& parameters, const Read& read,
                   const fs::path& folder, const ExportOptions& options) {
  write_weights(list_adapters(record, parameters, read, options.dtype), folder, INT64_MAX);
  move_file(folder / kWeightsName, folder / "adapter_model.safetensors");
  write_atomically(folder / "adapter_config.json",
                   adapter_config(record, family_of(record), parameters));
}

void write_folder(const fs::path& folder, const std::function<void(const fs::path&)>& fill) {
  std::error_code error;
  const fs::path draft = folder.string() + ".partial-" + random_name();
  if (!fs::create_directories(draft, error))
    refuse_file(folder, "cannot be made: " + error.message());
  const absl::Cleanup discard = [&] { fs::remove_all(draft, error); };
  fill(draft);
  sync_folder(draft);
  move_file(draft, folder);
  sync_folder(folder.parent_path());
}

}  // namespace

std::string export_model(const std::string& record, const std::vector<std::string>& parameters,
                         const std::function<Array(const std::string&)>& read,
                         const fs::path& folder, const ExportOptions& options) {
  if (record.empty()) {
    throw ValueError(
        "only a Hugging Face model, or a preset without experts, can be exported; transformers has "
        "no class for another graph");
  }
  if (options.dtype && !is_float(*options.dtype))
    throw ValueError("an export's type must be a float");
  std::error_code ignored;
  if (is_there(folder) && !(fs::is_directory(folder, ignored) && fs::is_empty(folder, ignored)))
    refuse_file(folder, "is already there. Name a new or empty folder");
  try {
    const Json parsed = Json::parse(record);
    if (parsed.at("version") > kRecordVersion)
      throw ValueError("the checkpoint's model was recorded by a later release");
    fs::path target = fs::weakly_canonical(fs::absolute(folder));
    if (!target.has_filename()) target = target.parent_path();
    std::string warning;
    write_folder(target, [&](const fs::path& draft) {
      Json config = config_in(parsed);
      warning = write_text_files(parsed, options.tokenizer, draft, config);
      if (options.adapter) return write_adapter(parsed, parameters, read, draft, options);
      write_model(parsed, std::move(config), parameters, read, draft, options);
    });
    return warning;
  } catch (const Json::exception& error) {
    throw ValueError(
        fmt::format("the checkpoint's record of its model is damaged: {}", error.what()));
  }
}

}  // namespace shardwright::internal::hf
