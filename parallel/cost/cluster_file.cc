// A cluster as a TOML file: a preset's kind, and whatever differs from it.
#include <absl/strings/ascii.h>

#include <cmath>

#include "core/io/toml_file.h"
#include "parallel/cost/cluster.h"
#include "parallel/plan.h"

namespace shardwright::internal {
namespace {

constexpr int kFormatVersion = 1;
constexpr size_t kMostLevels = 8;
constexpr double kHuge = 1e18;

struct RateKey {
  std::string_view name;
  double Rates::*field;
  double least;
  double most;
};

constexpr std::array<RateKey, 16> kRateKeys = {{
    {"matrix_16", &Rates::matrix_16, 1, kHuge},
    {"matrix_32", &Rates::matrix_32, 1, kHuge},
    {"matrix_64", &Rates::matrix_64, 1, kHuge},
    {"half_side", &Rates::half_side, 0, 1e6},
    {"half_depth", &Rates::half_depth, 0, 1e6},
    {"processors", &Rates::processors, 0, 1e6},
    {"attention", &Rates::attention, 1e-3, 100},
    {"half_keys", &Rates::half_keys, 0, 1e6},
    {"operations", &Rates::operations, 1, kHuge},
    {"bandwidth", &Rates::bandwidth, 1, kHuge},
    {"launch", &Rates::launch, 0, 1},
    {"step", &Rates::step, 0, 100},
    {"overlap", &Rates::overlap, 0, 1},
    {"spread", &Rates::speed_spread, 0, 1},
    {"meeting", &Rates::meeting, 0, 1},
    {"threading", &Rates::threading, 0, 2},
}};

// Keys are taken out as they are read, so that those left over are the unknown ones.
class Section {
 public:
  Section(const std::string& path, const toml::table& table, std::string prefix)
      : path_(path), table_(table), prefix_(std::move(prefix)) {
    for (const auto& [key, node] : table) {
      const std::string name = absl::AsciiStrToLower(std::string(key.str()));
      if (!left_.emplace(name, &node).second) refuse(node, name, "is given twice");
    }
  }

  [[noreturn]] void refuse(const toml::node& node, std::string_view key,
                           std::string_view why) const {
    throw ValueError(fmt::format("{}:{}: {}{:.60} {}", path_,
                                 std::max(node.source().begin.line, 1U), prefix_, key, why));
  }

  const toml::node* take(std::string_view key) {
    known_.push_back(key);
    const auto found = left_.extract(std::string(key));
    return found ? found.mapped() : nullptr;
  }

  const toml::node& require(std::string_view key) {
    const toml::node* node = take(key);
    if (node == nullptr) refuse(table_, key, "is missing");
    return *node;
  }

  // Leaves `number` as it is if the key is absent, unless it is then out of range.
  template <typename Number>
  void read(std::string_view key, Number& number, double least, double most) {
    const toml::node* node = static_cast<double>(number) < least ? &require(key) : take(key);
    if (node == nullptr) return;
    const double value = node->is_number() ? node->value_or(std::nan("")) : std::nan("");
    const bool whole = std::is_integral_v<Number>;
    if (!(value >= least && value <= most) || (whole && value != std::floor(value))) {
      refuse(
          *node, key,
          fmt::format("must be a {}number from {:g} to {:g}", whole ? "whole " : "", least, most));
    }
    number = static_cast<Number>(value);
  }

  Section section(const toml::node& node, std::string_view key) const {
    if (!node.is_table()) refuse(node, key, "must be a table");
    return {path_, *node.as_table(), std::string(key) + "."};
  }

  void finish() const {
    if (left_.empty()) return;
    refuse(*left_.begin()->second, left_.begin()->first,
           fmt::format("is not a key here; the keys are {}", fmt::join(known_, ", ")));
  }

 private:
  const std::string& path_;
  const toml::table& table_;
  std::string prefix_;
  std::map<std::string, const toml::node*> left_;
  std::vector<std::string_view> known_;
};

void read_link(Section link, Level& level) {
  link.read("bandwidth", level.bandwidth, 1, kHuge);
  link.read("latency", level.latency, 0, 10);
  link.read("reduction", level.reduction, 0.1, 10);
  link.finish();
}

// `calibrate` gives every GPU the kind "h100". In those of its files that have no architecture, an
// A100 shows by its count of processors.
void read_architecture(Section& top, Cluster& cluster) {
  constexpr int kOldest = 50;
  constexpr int kNewest = 999;
  const Cluster a100 = preset_node("a100").value();
  if (cluster.rates.processors == a100.rates.processors) cluster.architecture = a100.architecture;
  top.read("architecture", cluster.architecture, kOldest, kNewest);
}

// The levels of links between a node and the whole cluster.
void read_groups(const Section& top, const toml::node& groups, Cluster& cluster) {
  if (!groups.is_array_of_tables() || groups.as_array()->size() > kMostLevels)
    top.refuse(groups, "group",
               fmt::format("must be at most {} tables, each headed [[group]]", kMostLevels));
  int nodes = 1;
  for (const toml::node& node : *groups.as_array()) {
    Section group = top.section(node, "group");
    const int inner = std::exchange(nodes, 0);
    group.read("nodes", nodes, inner + 1, kMaxDevices);
    Level level = cluster.levels.back();
    level.devices =
        static_cast<int>(std::min<int64_t>(int64_t{nodes} * cluster.devices_per_node, kMaxDevices));
    read_link(std::move(group), level);
    cluster.levels.insert(cluster.levels.end() - 1, level);
  }
}

}  // namespace

Cluster read_cluster(const std::string& path) {
  const toml::table table = read_toml(path, "a cluster");
  Section top(path, table, "");
  if (const toml::node* version = top.take("version");
      version != nullptr && version->value_or(0) != kFormatVersion)
    top.refuse(*version, "version",
               fmt::format("must be {}, the one that this Shardwright reads", kFormatVersion));
  const toml::node& kind = top.require("kind");
  const std::optional<Cluster> preset = preset_node(kind.value_or(""));
  if (!preset) top.refuse(kind, "kind", R"(must be "a100", "h100", "h200" or "cpu")");
  Cluster cluster = *preset;
  cluster.name = path;
  top.read("devices_per_node", cluster.devices_per_node, 1, kMaxDevices);
  const int most_nodes = kMaxDevices / cluster.devices_per_node;
  top.read("nodes", cluster.nodes, 1, most_nodes);
  cluster.levels[0].devices = cluster.devices_per_node;
  if (cluster.device == DeviceKind::kCpu) {
    cluster.cores = cluster.devices_per_node;
    top.read("cores", cluster.cores, 1, kMaxDevices);
  }
  top.read("memory", cluster.memory, 0, kHuge);
  if (const toml::node* node = top.take("rates")) {
    Section rates = top.section(*node, "rates");
    for (const RateKey& key : kRateKeys)
      rates.read(key.name, cluster.rates.*key.field, key.least, key.most);
    rates.finish();
  }
  if (cluster.device == DeviceKind::kCuda) read_architecture(top, cluster);
  if (const toml::node* node = top.take("node"))
    read_link(top.section(*node, "node"), cluster.levels.front());
  if (const toml::node* node = top.take("network"))
    read_link(top.section(*node, "network"), cluster.levels.back());
  if (const toml::node* node = top.take("group")) read_groups(top, *node, cluster);
  top.finish();
  return cluster;
}

std::string to_toml(const Cluster& cluster) {
  const bool cpu = cluster.device == DeviceKind::kCpu;
  std::string text =
      fmt::format("version = {}\nkind = \"{}\"\nnodes = {}\ndevices_per_node = {}\n",
                  kFormatVersion, cpu ? "cpu" : "h100", cluster.nodes, cluster.devices_per_node);
  if (cpu) text += fmt::format("cores = {}\n", cluster.cores);
  if (!cpu) text += fmt::format("architecture = {}\n", cluster.architecture);
  text += fmt::format("memory = {}\n\n[rates]\n", cluster.memory);
  for (const RateKey& key : kRateKeys)
    text += fmt::format("{} = {:.4g}\n", key.name,
                        std::clamp(cluster.rates.*key.field, key.least, key.most));
  for (const Level& level : cluster.levels) {
    text += &level == &cluster.levels.front() ? "\n[node]"
            : &level == &cluster.levels.back()
                ? "\n[network]"
                : fmt::format("\n[[group]]\nnodes = {}", level.devices / cluster.devices_per_node);
    text += fmt::format("\nbandwidth = {:.4g}\nlatency = {:.4g}\nreduction = {:.4g}\n",
                        level.bandwidth, level.latency, std::clamp(level.reduction, 0.1, 10.0));
  }
  return text;
}

}  // namespace shardwright::internal
