// A Hugging Face config.json, as `transformers` 4 and 5 spell it.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

#include "models/language_model.h"

namespace shardwright::internal::hf {

struct Description {
  models::Config config;
  std::string json;  // All of the file's settings.
};

// A setting that changes what the model computes, and that the built-in models lack, is a
// ValueError, unless `only_shapes` matter. So are two settings that contradict each other. A `bare`
// file has only the dropout that it names. `earlier` is the record of the checkpoint that the job
// goes on from, if there is one.
Description read_config(const std::filesystem::path& path, bool only_shapes, bool bare,
                        const std::string& earlier = "");

// The config.json of a preset that has no experts.
std::string config_json(const models::Config& config);

// Reads a JSON object. A file past `most_bytes`, or nested more than 32 deep, is a ValueError.
nlohmann::json read_json(const std::filesystem::path& path, size_t most_bytes);

}  // namespace shardwright::internal::hf
