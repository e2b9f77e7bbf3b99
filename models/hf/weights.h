// The safetensors files of a Hugging Face folder.
#pragma once

#include <filesystem>
#include <map>

#include "core/io/file_value.h"
#include "core/io/files.h"

namespace shardwright::internal::hf {

constexpr const char* kWeightsName = "model.safetensors";
constexpr const char* kIndexName = "model.safetensors.index.json";

using Weights = std::map<std::string, FileValue>;

// `file` is the value's.
inline std::string_view bytes_of(const FileValue& value, const MappedFile& file) {
  return file.bytes().substr(value.offset, element_count(value.shape) * size_of(value.dtype));
}

// Where each tensor lies; it reads only headers. Whatever is wrong is a ValueError.
Weights find_weights(const std::filesystem::path& folder);

}  // namespace shardwright::internal::hf
