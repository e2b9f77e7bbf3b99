// The files of an export that say how text goes in and comes out: the tokenizer, its chat
// templates, and the tokens at which generation stops.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace shardwright::internal::hf {

// Writes them into `folder` as the model of `record` was trained with them, and adds its stop
// tokens to `config`. `tokenizer` is a folder that the user named, or empty. A tokenizer that lacks
// tokens of the training data is a ValueError. Returns what the user should be warned of, if
// anything.
std::string write_text_files(const nlohmann::json& record, const std::filesystem::path& tokenizer,
                             const std::filesystem::path& folder, nlohmann::json& config);

}  // namespace shardwright::internal::hf
