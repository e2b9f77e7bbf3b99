// `shardwright libraries`.
#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "core/op/library.h"
#include "launcher/cli/commands.h"
#include "runtime/exec/library_list.h"

namespace shardwright::internal {
namespace {

using Json = nlohmann::ordered_json;

Json entry_of(const Library& library, const std::vector<ExpansionStatus>& statuses) {
  Json nodes = Json::object();
  for (const ExpansionStatus& status : statuses) {
    if (status.library != library.name) continue;
    nodes[status.node].push_back({{"name", status.expansion},
                                  {"environments", status.environments},
                                  {"applies", status.why_not.empty()},
                                  {"why_not", status.why_not}});
  }
  return {{"name", library.name},
          {"needs", library.needs},
          {"default", library.default_expansion},
          {"nodes", nodes}};
}

std::string dumped(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

// Returns the text with its control characters escaped.
std::string shown(const std::string& text) {
  const std::string quoted = dumped(text);
  return std::ranges::any_of(text, [](unsigned char c) { return c < ' '; }) ? quoted : text;
}

// Nodes with the same expansions share their lines.
void print(const Library& library, const Json& nodes) {
  std::cout << shown(library.name);
  for (const std::string& need : library.needs)
    std::cout << (&need == library.needs.data() ? ", on " : ", ") << shown(need);
  std::cout << '\n';
  std::string names;
  for (auto node = nodes.begin(); node != nodes.end(); ++node) {
    names += (names.empty() ? "" : ", ") + shown(node.key());
    if (std::next(node) != nodes.end() && *std::next(node) == *node) continue;
    std::cout << "  " << std::exchange(names, "") << '\n';
    for (const Json& expansion : *node) {
      const std::string name = expansion["name"];
      std::cout << fmt::format(
          "    {:<10} {}{}\n", shown(name),
          expansion["applies"] ? "applies" : "not here: " + shown(expansion["why_not"]),
          name == library.default_expansion ? " (the default)" : "");
    }
  }
}

}  // namespace

int libraries_command(bool json) {
  const std::vector<ExpansionStatus> statuses = list_expansions();
  Json all = Json::array();
  for (const Library& library : libraries()) {
    all.push_back(entry_of(library, statuses));
    if (!json) print(library, all.back()["nodes"]);
  }
  if (json) std::cout << dumped(all, 2) << '\n';
  return kExitDone;
}

}  // namespace shardwright::internal
