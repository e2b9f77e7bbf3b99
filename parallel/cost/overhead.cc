// NCCL's sizes are those of version 2.28 with its default settings, on nodes with NVSwitch. It
// connects at first use, so only the communicators and the peers that a rank uses cost memory.
#include "parallel/cost/overhead.h"

#include <algorithm>
#include <set>

#include "parallel/layout/route.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

// A kernel node takes about 10 KB, and some launches, such as attention's gradient, make several.
constexpr int64_t kBytesPerLaunch = 16 << 10;

// One channel's way in and way out. The buffers of the three protocols have 4, 0.5 and 4.7 MiB
// (init.cc), and each of the two ends is rounded up to 2 MiB (transport/p2p.cc).
constexpr int64_t kConnectionBytes = 12 * kMiB;
// Twelve rings fill a GPU's NVLinks, and each is doubled (graph/connect.cc).
constexpr int64_t kCollectiveChannels = 24;
// Reduction in the switch, from Hopper on, has 16 channels of 2 MiB for each member in the node
// (transport/nvls.cc).
constexpr int64_t kNvlsBytesPerMember = 32 * kMiB;
// Every peer of sends and receives gets as many channels as the slowest path in the job, rounded up
// to a power of two (graph/paths.cc).
constexpr int64_t kPeerChannelsOnOneNode = 32;
constexpr int64_t kPeerChannelsOnManyNodes = 2;
// Peers on other nodes share 32 channels of 2 MiB each way (transport/net.cc).
constexpr int64_t kSharedNetworkBytes = 128 * kMiB;

struct NcclGroup {
  AxisList axes;
  bool all_reduces = false;
};

// The stage's first rank stands for the others.
int64_t communicator_bytes(const NcclGroup& group, const Cluster& cluster) {
  const std::vector<int> members = group_of(0, group.axes);
  if (members.size() < 2) return 0;
  // An all-reduce may also use a tree, which adds the way back to each of a ring's neighbours.
  const int64_t connections = group.all_reduces && members.size() > 2 ? 2 : 1;
  const int64_t in_node =
      std::ranges::count_if(members, [&](int rank) { return rank < cluster.devices_per_node; });
  constexpr int kHopper = 90;
  const bool has_nvls = cluster.architecture >= kHopper && in_node > 2;
  return connections * kCollectiveChannels * kConnectionBytes +
         (has_nvls ? in_node * kNvlsBytesPerMember : 0);
}

int64_t peer_bytes(int64_t peers, const PlanData& plan, const Cluster& cluster) {
  if (peers == 0) return 0;
  if (plan.ranks() <= cluster.devices_per_node)
    return peers * kPeerChannelsOnOneNode * kConnectionBytes;
  const int64_t in_node = std::min<int64_t>(peers, cluster.devices_per_node - 1);
  return in_node * kPeerChannelsOnManyNodes * kConnectionBytes + kSharedNetworkBytes;
}

int64_t nccl_bytes(const PlanData& plan, int stage, const Cluster& cluster) {
  std::vector<NcclGroup> groups;
  std::vector<std::pair<int, AxisList>> exchanges;  // With a stage, along these axes.
  for (const Transfer& transfer : plan.transfers) {
    if (transfer.kind == TransferKind::kSlice) continue;
    if (transfer.from_stage != stage && transfer.to_stage != stage) continue;
    if (is_named(transfer.kind)) {
      // Groups of the whole job share its communicator, however their axes are written.
      const AxisList axes = block_count(transfer.group) == plan.ranks()
                                ? AxisList{{.size = plan.ranks()}}
                                : transfer.group;
      auto group = std::ranges::find(groups, axes, &NcclGroup::axes);
      if (group == groups.end()) group = groups.insert(group, {axes});
      group->all_reduces |= transfer.kind == TransferKind::kAllReduce;
    } else {
      const std::pair exchange(
          transfer.from_stage == stage ? transfer.to_stage : transfer.from_stage, transfer.group);
      if (std::ranges::find(exchanges, exchange) == exchanges.end()) exchanges.push_back(exchange);
    }
  }
  std::set<int> peers;
  for (const auto& [other, axes] : exchanges) {
    for (int member : group_of(0, axes)) peers.insert(other * plan.stage_ranks + member);
  }
  peers.erase(stage * plan.stage_ranks);
  int64_t bytes = peer_bytes(std::ssize(peers), plan, cluster);
  for (const NcclGroup& group : groups) bytes += communicator_bytes(group, cluster);
  return bytes;
}

}  // namespace

Overhead overhead_of(const PlanData& plan, const Cluster& cluster) {
  Overhead most;
  if (plan.device != DeviceKind::kCuda) return most;
  for (int stage = 0; stage < std::ssize(plan.stages); ++stage) {
    const int64_t nccl = nccl_bytes(plan, stage, cluster);
    for (const Program& program : plan.stages[stage].programs) {
      const GraphCount graphs = count_graphs(plan, program);
      const Overhead own{graphs, graphs.launches * kBytesPerLaunch, nccl};
      if (own.bytes() > most.bytes()) most = own;
    }
  }
  return most;
}

}  // namespace shardwright::internal
