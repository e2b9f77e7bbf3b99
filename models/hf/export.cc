#include "models/hf/export.h"

#include <absl/cleanup/cleanup.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/safetensors.h"
#include "models/hf/adapter.h"
#include "models/hf/names.h"
#include "models/hf/source.h"

namespace shardwright::internal::hf {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::array kTokenizerFiles = {"tokenizer.json", "tokenizer.model", "vocab.json"};
constexpr std::array kOtherFiles = {"tokenizer_config.json", "special_tokens_map.json",
                                    "added_tokens.json",     "merges.txt",
                                    "chat_template.jinja",   "generation_config.json"};

struct Exported {
  std::string key;
  DType dtype;
  std::function<Array()> read;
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
  return tensors;
}

Read with_adapters_merged(const Json& record, const std::vector<std::string>& parameters,
                          const Read& read) {
  if (!record.contains("lora")) return read;
  const Json& lora = record.at("lora");
  const double scale = lora.at("alpha").get<double>() / lora.at("rank").get<double>();
  return [&, scale](const std::string& name) {
    const std::string a = layer_of(name).append(kLoraA);
    if (!name.ends_with(".weight") || std::ranges::find(parameters, a) == parameters.end())
      return read(name);
    return merged(read(name), read(a), read(layer_of(name).append(kLoraB)), scale);
  };
}

// The widest types come first, which keeps every tensor aligned.
std::vector<Exported> list_tensors(const Json& record, const std::vector<std::string>& parameters,
                                   const Read& read, std::optional<DType> dtype) {
  const Json& dtypes = record.at("dtypes");
  const bool tied = std::ranges::find(parameters, "head.weight") == parameters.end();
  std::vector<Exported> tensors;
  for (const std::string& name : parameters) {
    if (is_adapter(name)) continue;
    const Key key = key_of(family_of(record), record.at("prefix"), name);
    const auto add = [&](const std::string& as) {
      tensors.push_back({as, dtype.value_or(type_named(dtypes.value(as, ""))), [&read, name, key] {
                           return key.transposed ? transposed(read(name)) : read(name);
                         }});
    };
    const bool is_also_head = tied && name == "embed.weight" && dtypes.contains(kHeadKey);
    if (is_also_head) add(kHeadKey);
    if (!is_also_head || dtypes.contains(key.name)) add(key.name);
  }
  add_derived(record, tensors);
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const Exported& each) { return size_of(each.dtype); });
  return tensors;
}

void write_weights(const std::vector<Exported>& tensors, const fs::path& folder,
                   int64_t shard_bytes) {
  constexpr int64_t kEntryBytes = 160;  // Beside its key.
  int64_t header_bytes = kEntryBytes;
  for (const Exported& tensor : tensors) header_bytes += kEntryBytes + std::ssize(tensor.key);
  std::optional<SafetensorsWriter> file;
  std::map<std::string, int> places;
  int shards = 0;
  int64_t total = 0;
  for (const Exported& tensor : tensors) {
    Array array = tensor.read();
    if (array.dtype() != tensor.dtype) array = array.cast(tensor.dtype);
    if (!file || file->bytes() + std::ssize(array.bytes()) > shard_bytes) {
      if (file) file->finish();
      file.emplace(folder / std::to_string(++shards), header_bytes, R"({"format":"pt"})");
    }
    if (!file->try_add(tensor.key, array))
      throw Error(fmt::format("\"{}\" does not fit its file's header", tensor.key));
    places[tensor.key] = shards;
    total += std::ssize(array.bytes());
  }
  if (file) file->finish();
  if (shards == 1) return move_file(folder / "1", folder / kWeightsName);
  const auto name_of = [&](int shard) {
    return fmt::format("model-{:05}-of-{:05}.safetensors", shard, shards);
  };
  for (int shard = 1; shard <= shards; ++shard)
    move_file(folder / std::to_string(shard), folder / name_of(shard));
  Json index = {{"metadata", {{"total_size", total}}}};
  for (const auto& [key, shard] : places) index["weight_map"][key] = name_of(shard);
  write_atomically(folder / kIndexName, index.dump(2) + "\n");
}

bool has_tokenizer(const fs::path& folder) {
  return !folder.empty() && std::ranges::any_of(kTokenizerFiles, [&](const char* name) {
    return is_there(folder / name);
  });
}

void copy_files(const fs::path& from, const fs::path& to, std::span<const char* const> names) {
  for (const char* name : names) {
    if (!from.empty() && is_there(from / name))
      write_atomically(to / name, MappedFile(from / name).bytes());
  }
}

void write_model(const Json& record, const std::vector<std::string>& parameters, const Read& read,
                 const fs::path& folder, const ExportOptions& options) {
  Json config = record.at("config");
  if (options.dtype || record.at("dtypes").empty())
    config["dtype"] = config["torch_dtype"] = to_string(options.dtype.value_or(DType::kFloat32));
  write_atomically(folder / "config.json", config.dump(2) + "\n");
  const Read whole = with_adapters_merged(record, parameters, read);
  write_weights(list_tensors(record, parameters, whole, options.dtype), folder,
                options.shard_bytes);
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
  if (!options.tokenizer.empty() && !has_tokenizer(options.tokenizer))
    refuse_file(options.tokenizer, "is not a folder with a tokenizer");
  try {
    const Json parsed = Json::parse(record);
    if (parsed.at("version") != kRecordVersion)
      throw ValueError("the checkpoint's model was recorded by a later release");
    const fs::path tokenizer = options.tokenizer.empty()
                                   ? fs::path(parsed.at("folder").get<std::string>())
                                   : options.tokenizer;
    fs::path target = fs::weakly_canonical(fs::absolute(folder));
    if (!target.has_filename()) target = target.parent_path();
    write_folder(target, [&](const fs::path& draft) {
      copy_files(tokenizer, draft, kTokenizerFiles);
      copy_files(tokenizer, draft, kOtherFiles);
      (options.adapter ? write_adapter : write_model)(parsed, parameters, read, draft, options);
    });
    return tokenizer.empty() || has_tokenizer(tokenizer)
               ? ""
               : fmt::format("the export has no tokenizer, as \"{}\" has none", tokenizer.string());
  } catch (const Json::exception& error) {
    throw ValueError(
        fmt::format("the checkpoint's record of its model is damaged: {}", error.what()));
  }
}

}  // namespace shardwright::internal::hf
