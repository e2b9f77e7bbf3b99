// Writes a folder that `transformers` loads.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "core/array.h"

namespace shardwright::internal::hf {

struct ExportOptions {
  std::optional<DType> dtype =
      std::nullopt;  // By default each tensor's as it was imported, or else float32.
  std::filesystem::path tokenizer =
      {};  // Its folder. By default, the one that the model came from.
  int64_t shard_bytes = int64_t{5} << 30;
  bool adapter = false;  // Only LoRA's matrices, for `peft`. Otherwise they are merged.
};

// Holds one parameter at a time. `folder` must be new or empty, and appears only when it is whole.
// Returns what the user should be warned of, if anything.
std::string export_model(const std::string& record, const std::vector<std::string>& parameters,
                         const std::function<Array(const std::string&)>& read,
                         const std::filesystem::path& folder, const ExportOptions& options);

}  // namespace shardwright::internal::hf
