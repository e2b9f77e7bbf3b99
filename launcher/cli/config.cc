#include "launcher/cli/config.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "core/base/error.h"
#include "core/io/toml_file.h"

namespace shardwright::internal {
namespace {

class ConfigReader {
 public:
  explicit ConfigReader(std::string path) : path_(std::move(path)) {}

  std::vector<ConfigEntry> read() {
    add_table(read_toml(path_, "--config"), /*is_group=*/false);
    return entries_;
  }

 private:
  std::string place_of(const toml::node& node) const {
    return fmt::format("{}:{}", path_, node.source().begin.line);
  }

  std::string text_of(const toml::node& node) const {
    if (const auto* text = node.as_string()) return text->get();
    if (const auto* number = node.as_integer()) return std::to_string(number->get());
    if (const auto* number = node.as_floating_point()) return fmt::to_string(number->get());
    if (const auto* truth = node.as_boolean()) return fmt::to_string(truth->get());
    throw ValueError(place_of(node) +
                     ": a value is a string, a number, true or false, or a list of those");
  }

  void add_table(const toml::table& table, bool is_group) {
    for (const auto& [key, node] : table) {
      ConfigEntry entry{place_of(node), "--" + absl::AsciiStrToLower(std::string(key.str()))};
      std::ranges::replace(entry.flag, '_', '-');
      if (node.is_table() && entry.flag == "--parallel") {
        std::vector<std::string> items;
        for (const auto& [name, value] : *node.as_table())
          items.push_back(fmt::format("{}={}", name.str(), text_of(value)));
        entry.values = {fmt::to_string(fmt::join(items, ","))};
      } else if (node.is_table() && !is_group) {
        add_table(*node.as_table(), /*is_group=*/true);
        continue;
      } else if (const auto* list = node.as_array()) {
        for (const toml::node& item : *list) entry.values.push_back(text_of(item));
      } else {
        entry.values = {text_of(node)};
      }
      add(std::move(entry));
    }
  }

  void add(ConfigEntry entry) {
    const auto [first, is_new] = places_.try_emplace(entry.flag, entry.place);
    if (!is_new) {
      throw ValueError(fmt::format("{}: {} is also set at {}", entry.place, entry.flag.substr(2),
                                   first->second));
    }
    entries_.push_back(std::move(entry));
  }

  std::string path_;
  std::vector<ConfigEntry> entries_;
  std::map<std::string, std::string> places_;
};

}  // namespace

std::vector<ConfigEntry> read_config(const std::filesystem::path& path) {
  return ConfigReader(path).read();
}

}  // namespace shardwright::internal
