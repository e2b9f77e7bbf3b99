// A TOML file of flags.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace shardwright::internal {

struct ConfigEntry {
  std::string place;  // "job.toml:3"
  std::string flag;   // "--global-batch"
  std::vector<std::string> values;
};

// A key is a flag's name in any letter case, with "-" or "_". A table only groups its keys, but
// `parallel` becomes that flag's list. What cannot be a flag is a ValueError that names its line.
std::vector<ConfigEntry> read_config(const std::filesystem::path& path);

}  // namespace shardwright::internal
