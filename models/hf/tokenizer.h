// Telling tokenizers apart.
#pragma once

#include <filesystem>
#include <string>

namespace shardwright::internal::hf {

// A hash of what the first `count` ids of a tokenizer.json stand for, however the file is spelled.
std::string vocabulary_hash(const std::filesystem::path& path, int64_t count);

// The tokenizer.json of the model that a graph's provenance records. Empty if it has none.
std::filesystem::path tokenizer_of(const std::string& record);

}  // namespace shardwright::internal::hf
