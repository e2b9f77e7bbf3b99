// A model's record: the JSON text, kept in its graph and its checkpoints, that an export needs
// beside the parameters. `record_of` begins one, and docs/formats.md has its keys. A graph that
// cannot be exported has an empty one, which these functions leave so.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "models/hf/tokenizer.h"

namespace shardwright::internal::hf {

// What a record keeps of the prepared folders that a model trains on: their tokenizer, chat
// templates and stop tokens, as JSON text. Empty for no folders. Folders with different templates
// are a ValueError, since an export can hold only one of each name.
std::string describe_data(const std::vector<std::filesystem::path>& folders);

// The record once the model has also trained on the data that `describe_data` gave.
std::string after_training(const std::string& record, const std::string& data);
// The record once the model has the weights of a checkpoint whose record is `earlier`.
std::string after_loading(const std::string& record, const std::string& earlier);

// The folder that `prepare` took a prepared folder's tokenizer from. Empty if it is not known.
std::filesystem::path tokenizer_folder_of(const std::filesystem::path& prepared);

// Where the model of a record came from. All are empty for an empty record.
struct ModelOrigin {
  std::filesystem::path folder;
  std::string name;      // On the hub, if it came from there.
  std::string revision;  // As the user named it.
  std::string commit;
  std::optional<Tokenizer> tokenizer;  // As in `Source`.
  bool has_added_tokens = false;
};
ModelOrigin origin_in(const std::string& record);

Tokenizer tokenizer_in(const nlohmann::json& entry);
nlohmann::json json_of(const Tokenizer& tokenizer);

// The record's config.json, spelled so that `transformers` reads it as it was trained.
nlohmann::json config_in(const nlohmann::json& record);
// A folder's config.json, for a job that goes on from a checkpoint whose record is `earlier`.
nlohmann::json config_to_continue(nlohmann::json config, const std::string& earlier);

}  // namespace shardwright::internal::hf
