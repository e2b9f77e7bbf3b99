// What the command leaves to the Python package.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace shardwright::internal {

// OWNER/NAME, where there is no folder OWNER, and NAME is not that of a graph or a config.
bool is_hub_name(const std::string& model);

// Each also has the files of the one before.
enum class HubFiles : uint8_t { kConfig, kTokenizer, kAll };

// Its folder in the hub's cache, at `revision` unless that is empty. A failure is a ValueError.
std::filesystem::path fetch_from_hub(const std::string& name, const std::string& revision,
                                     HubFiles wanted);

// Becomes the package's program for a subcommand.
[[noreturn]] void run_in_python(const std::string& command,
                                const std::vector<std::string>& arguments);

}  // namespace shardwright::internal
