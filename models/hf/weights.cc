#include "models/hf/weights.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/io/safetensors.h"
#include "models/hf/config.h"

namespace shardwright::internal::hf {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostIndexBytes = 64 << 20;

Weights weights_in(const fs::path& path) {
  const SafetensorsFile file(MappedFile(path), path);
  Weights weights;
  for (const auto& [key, entry] : file.entries())
    weights[key] = {fs::absolute(path), entry.bytes.data() - file.file().bytes().data(),
                    entry.type.dtype, entry.type.shape};
  return weights;
}

Weights weights_by_index(const fs::path& path) {
  const nlohmann::json places = read_json(path, kMostIndexBytes)["weight_map"];
  if (!places.is_object()) refuse_file(path, "has no weight_map");
  std::map<std::string, Weights> shards;
  Weights weights;
  for (const auto& [key, place] : places.items()) {
    if (!place.is_string()) refuse_file(path, fmt::format("names no file for \"{}\"", key));
    const auto name = place.get<std::string>();
    if (name.find('/') != std::string::npos || name == "..")
      refuse_file(path, fmt::format("points outside its folder, to \"{}\"", name));
    const fs::path shard = path.parent_path() / name;
    if (!shards.contains(name)) {
      if (!is_there(shard))
        refuse_file(path, fmt::format("names the shard \"{}\", which is missing", name));
      shards[name] = weights_in(shard);
    }
    if (!shards[name].contains(key))
      refuse_file(shard, fmt::format("lacks \"{}\", which the index puts there", key));
    weights[key] = shards[name][key];
  }
  return weights;
}

}  // namespace

Weights find_weights(const fs::path& folder) {
  if (is_there(folder / kWeightsName)) return weights_in(folder / kWeightsName);
  if (is_there(folder / kIndexName)) return weights_by_index(folder / kIndexName);
  for (const std::string& name : names_in(folder)) {
    if (name.starts_with("pytorch_model") || name.ends_with(".pt") || name.ends_with(".pth")) {
      refuse_file(folder / name,
                  "is a pickle, which can run code, and so is not read. Save the model as "
                  "safetensors, with save_pretrained");
    }
  }
  refuse_file(folder, fmt::format("has neither {} nor {}. For random weights, name its config.json",
                                  kWeightsName, kIndexName));
}

}  // namespace shardwright::internal::hf
