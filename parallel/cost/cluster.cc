#include "parallel/cost/cluster.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>

#include <regex>

#include "core/base/error.h"
#include "core/io/files.h"
#include "parallel/plan.h"

namespace shardwright::internal {
namespace {

constexpr int kDgxGpus = 8;

// Each node has NVSwitch, and an InfiniBand port for each GPU. Rates are below the data sheets' by
// what matmuls, copies and NCCL's rings lose under sustained load; docs/performance.md has the
// method. Memory is the total that nvidia-smi shows.
Cluster a100() {
  return {.name = "a100",
          .devices_per_node = kDgxGpus,
          .memory = int64_t{81'920} << 20,
          .architecture = 80,
          .rates = {.matrix_16 = 235e12,
                    .matrix_32 = 18e12,
                    .matrix_64 = 18e12,
                    .half_side = 48,
                    .half_depth = 64,
                    .processors = 108,
                    .attention = 0.8,
                    .half_keys = 256,
                    .operations = 14e12,
                    .bandwidth = 1.4e12,
                    .launch = 4e-6,
                    .step = 2e-4,
                    .overlap = 0.85,
                    .speed_spread = 0.02},
          .levels = {{kDgxGpus, 190e9, 3e-6}, {0, 22e9, 8e-6}}};
}

Cluster h100() {
  Cluster cluster = a100();
  cluster.name = "h100";
  cluster.memory = int64_t{81'559} << 20;
  cluster.architecture = 90;
  cluster.rates.matrix_16 = 735e12;
  cluster.rates.matrix_32 = 50e12;
  cluster.rates.matrix_64 = 55e12;
  // Tiles are twice an A100's, and arithmetic has gained on memory.
  cluster.rates.half_side = 96;
  cluster.rates.half_depth = 192;
  cluster.rates.processors = 132;
  cluster.rates.attention = 0.7;
  cluster.rates.operations = 45e12;
  cluster.rates.bandwidth = 2.7e12;
  cluster.levels[0].bandwidth = 370e9;
  cluster.levels[0].reduction = 1.3;
  cluster.levels[1].bandwidth = 45e9;
  return cluster;
}

Cluster h200() {
  Cluster cluster = h100();
  cluster.name = "h200";
  cluster.memory = int64_t{143'771} << 20;
  cluster.rates.bandwidth = 3.9e12;
  return cluster;
}

// A recent server's core, with shared memory in a node and 10 Gb Ethernet between nodes.
Cluster cpu() {
  return {.name = "cpu",
          .device = DeviceKind::kCpu,
          .cores = 1,
          .rates = {.matrix_16 = 100e9,
                    .matrix_32 = 100e9,
                    .matrix_64 = 50e9,
                    .half_side = 12,
                    .half_depth = 8,
                    .attention = 0.7,
                    .half_keys = 64,
                    .operations = 40e9,
                    .bandwidth = 15e9,
                    .launch = 1e-6,
                    .step = 5e-4,
                    .meeting = 6e-4,
                    .threading = 0.9},
          .levels = {{1, 3e9, 3e-5}, {0, 1e9, 1e-4}}};
}

Cluster sized(Cluster cluster, int nodes, int per_node) {
  cluster.name = fmt::format("{}:{}x{}", cluster.name, nodes, per_node);
  cluster.nodes = nodes;
  cluster.levels[0].devices = cluster.devices_per_node = per_node;
  if (cluster.device == DeviceKind::kCpu) cluster.cores = per_node;
  return cluster;
}

}  // namespace

int64_t reserve_bytes(DeviceKind device) {
  return device == DeviceKind::kCuda ? int64_t{2} << 30 : int64_t{49} << 20;
}

std::optional<Cluster> preset_node(std::string_view kind) {
  for (const Cluster& each : {a100(), h100(), h200(), cpu()}) {
    if (each.name == absl::AsciiStrToLower(std::string(kind))) return each;
  }
  return std::nullopt;
}

Cluster node_of(const GpuFacts& gpu) {
  // An H100 has at most 94 GB, and the later cards that have more also have quicker memory.
  constexpr int64_t kLargestH100 = int64_t{100} << 30;
  Cluster cluster = gpu.architecture < kDefaultArchitecture ? a100()
                    : gpu.memory_bytes <= kLargestH100      ? h100()
                                                            : h200();
  cluster.architecture = gpu.architecture;
  cluster.memory = gpu.memory_bytes;
  return cluster;
}

Cluster find_cluster(const std::string& name) {
  if (is_there(name)) return read_cluster(name);
  static const std::regex kForm(R"(\s*(\w+):(\d+)[xX](\d+)\s*)");
  constexpr size_t kLongest = 64;
  std::smatch parts;
  const std::optional<Cluster> node =
      name.size() <= kLongest && std::regex_match(name, parts, kForm) ? preset_node(parts.str(1))
                                                                      : std::nullopt;
  if (!node) {
    throw ValueError(fmt::format(
        "the cluster \"{:.200}\" is neither a file nor KIND:NODESxPER_NODE, such as h100:8x8. The "
        "kinds are a100, h100, h200 and cpu.",
        name));
  }
  const double nodes = std::stod(parts.str(2));
  const double per_node = std::stod(parts.str(3));
  if (nodes * per_node < 1 || nodes * per_node > kMaxDevices) {
    throw ValueError(fmt::format("the cluster \"{}\" has {:.0f} devices, and must have 1 to {}",
                                 name, nodes * per_node, kMaxDevices));
  }
  return sized(*node, static_cast<int>(nodes), static_cast<int>(per_node));
}

Cluster find_cluster(const std::string& name, DeviceKind device, int devices,
                     const std::optional<GpuFacts>& gpu) {
  if (name.empty()) {
    if (device == DeviceKind::kCpu) return sized(cpu(), 1, devices);
    return sized(gpu ? node_of(*gpu) : h100(), (devices + kDgxGpus - 1) / kDgxGpus,
                 std::min(devices, kDgxGpus));
  }
  Cluster cluster = find_cluster(name);
  if (cluster.device != device) {
    throw ValueError(fmt::format("the cluster \"{}\" has {} devices, but the plan is for {}", name,
                                 to_string(cluster.device), to_string(device)));
  }
  if (device == DeviceKind::kCuda && devices > cluster.devices()) {
    throw ValueError(fmt::format("the cluster \"{}\" has {} devices, but the plan needs {}", name,
                                 cluster.devices(), devices));
  }
  return cluster;
}

int64_t room_for_arena(const Cluster& cluster, int ranks) {
  if (cluster.memory == 0) return 0;
  const int sharing =
      cluster.device == DeviceKind::kCpu ? (ranks + cluster.nodes - 1) / cluster.nodes : 1;
  return std::max<int64_t>(cluster.memory / sharing - reserve_bytes(cluster.device), 1);
}

}  // namespace shardwright::internal
