// The machines that a plan's times are predicted for. examples/cluster.toml has the file format.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/base/types.h"
#include "core/device/gpu_facts.h"

namespace shardwright::internal {

// The links that join `devices` neighbouring devices.
struct Level {
  int devices = 0;       // 0 for all.
  double bandwidth = 0;  // Bytes a second that each device sends, while it also receives.
  double latency = 0;    // Seconds for one hop.
  double reduction = 1;  // An all-reduce's speed over a ring's, where the switches add.
};

// Rates are sustained ones, of one GPU or one core.
struct Rates {
  // FLOPs a second in a very large matmul of 16-, 32- and 64-bit floats.
  double matrix_16 = 0;
  double matrix_32 = 0;
  double matrix_64 = 0;
  // A matmul with this many rows or columns, or this depth, runs at half that rate.
  double half_side = 0;
  double half_depth = 0;
  double processors = 0;  // Each needs a tile of a matmul to work on.
  // Fused attention's share of the matrix rate, and the keys at which it reaches half of that.
  double attention = 0;
  double half_keys = 0;
  double operations = 0;    // A second, in generated kernels.
  double bandwidth = 0;     // Of memory, in bytes a second.
  double launch = 0;        // Seconds for each call.
  double step = 0;          // Seconds for each step, beside its calls.
  double overlap = 0;       // The share of a transfer's time in which the device can also compute.
  double speed_spread = 0;  // The standard deviation of devices' speeds, as a share.
  double meeting = 0;    // Seconds lost when ranks that have been computing wait for a collective.
  double threading = 1;  // What each further thread of a CPU worker adds, as a share of the first.
  // In place of `matrix_32` for a plan whose matmuls use TF32, and otherwise 0. No file has it.
  double matrix_tf32 = 0;
};

struct Cluster {
  std::string name;
  DeviceKind device = DeviceKind::kCuda;
  int nodes = 1;
  int devices_per_node = 1;
  int cores = 0;         // Of a CPU node, which its workers share.
  int64_t memory = 0;    // Of a GPU or of a CPU node; 0 if it is not known.
  int architecture = 0;  // Of a GPU: 90 for sm_90.
  Rates rates = {};
  // The links within a node come first, and then those further out.
  std::vector<Level> levels = {};

  int devices() const { return nodes * devices_per_node; }
};

// What a worker of any plan holds beside its arena: code and libraries' buffers. On a GPU that
// includes the context, and the part of the card's memory that the driver keeps from CUDA.
// parallel/cost/overhead.h has what a plan adds to it.
int64_t reserve_bytes(DeviceKind device);

// "h100:8x8", or the path of a file. Anything wrong is a ValueError, with a file's line and key.
Cluster find_cluster(const std::string& name);
// The same, or with no name, one that is just large enough, and whose GPUs are `gpu`.
Cluster find_cluster(const std::string& name, DeviceKind device, int devices,
                     const std::optional<GpuFacts>& gpu = std::nullopt);

// What each of so many ranks has for its arena and its plan's overhead, or 0 if that is not known.
int64_t room_for_arena(const Cluster& cluster, int ranks);

// One node of a kind such as "h100", if there is such a kind.
std::optional<Cluster> preset_node(std::string_view kind);
// One node of such GPUs, with the rates and links of the preset that is most like them.
Cluster node_of(const GpuFacts& gpu);
Cluster read_cluster(const std::string& path);
std::string to_toml(const Cluster& cluster);

}  // namespace shardwright::internal
