// Writes a folder that `transformers` loads.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "core/base/array.h"

namespace shardwright::internal::hf {

struct ExportOptions {
  // By default, a tensor keeps the type it was imported in if that holds its values, and is
  // otherwise float32.
  std::optional<DType> dtype = std::nullopt;
  std::filesystem::path tokenizer = {};  // Its folder. By default, the one it was trained with.
  int64_t shard_bytes = int64_t{5} << 30;
  bool adapter = false;  // Only LoRA's matrices, for `peft`. Otherwise they are merged.
};

// Holds one parameter at a time. `folder` must be new or empty, and appears only when it is whole.
// Returns what the user should be warned of, if anything.
std::string export_model(const std::string& record, const std::vector<std::string>& parameters,
                         const std::function<Array(const std::string&)>& read,
                         const std::filesystem::path& folder, const ExportOptions& options);

}  // namespace shardwright::internal::hf
