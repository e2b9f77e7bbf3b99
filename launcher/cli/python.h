// What the command leaves to the Python package.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace shardwright::internal {

// Whether `model` names a model on the Hugging Face hub: OWNER/NAME, where there is no folder
// OWNER, and NAME is not that of a graph or a config.
bool is_hub_name(const std::string& model);

// Which of a model's files to download. Each choice includes those before it.
enum class HubFiles : uint8_t { kConfig, kTokenizer, kAll };

// Returns the model's folder in the hub's cache, at `revision` unless that is empty. A failure is a
// ValueError.
std::filesystem::path fetch_from_hub(const std::string& name, const std::string& revision,
                                     HubFiles wanted);

// Replaces this process with the Python package's program for a subcommand.
[[noreturn]] void run_in_python(const std::string& command,
                                const std::vector<std::string>& arguments);

}  // namespace shardwright::internal
