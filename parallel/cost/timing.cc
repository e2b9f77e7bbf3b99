#include "parallel/cost/timing.h"

#include <algorithm>
#include <cmath>

#include "kernels/library_call.h"
#include "parallel/plan.h"

namespace shardwright::internal {
namespace {

double weight_of(const Term& term) {
  constexpr double kFunction = 12;
  constexpr double kDivision = 4;
  constexpr double kRandom = 80;
  if (term.code == Code::kUniform || term.code == Code::kNormal) return kRandom;
  if (term.code == Code::kRandomWord) return kRandom / 4;
  if (term.code == Code::kSqrt || (term.code >= Code::kDiv && term.code <= Code::kFloorMod))
    return kDivision;
  if ((term.code >= Code::kExp && term.code <= Code::kExpm1) || term.code == Code::kPow ||
      term.code == Code::kAtan2) {
    return kFunction;
  }
  return term.code <= Code::kLoad ? 0 : 1;
}

// How many of a group are among the first `span` ranks.
double members_within(const AxisList& group, int64_t span) {
  int64_t count = 1;
  for (Axis axis : group) count *= std::clamp<int64_t>(span / axis.stride, 1, axis.size);
  return static_cast<double>(count);
}

double real(int64_t number) { return static_cast<double>(number); }

}  // namespace

double operations_of(const Compute& body) {
  const std::vector<uint64_t> varies = free_indices(body);
  double total = 0;
  for (size_t t = 0; t < body.terms.size(); ++t) {
    const Term& term = body.terms[t];
    const uint64_t indices = term.code == Code::kReduce ? varies[term.args[0]] : varies[t];
    double count = weight_of(term);
    for (size_t i = 0; i < body.extents.size() && count > 0; ++i) {
      if ((indices >> i & 1) != 0) count *= real(body.extents[i]);
    }
    total += count;
  }
  return total;
}

Timing::Timing(const Cluster& cluster, int ranks, int stage_ranks)
    : rates_(cluster.rates), levels_(cluster.levels), stage_ranks_(stage_ranks) {
  levels_.back().devices = kMaxDevices;
  const auto scale = [&](double speed) {
    for (double* rate : {&rates_.matrix_16, &rates_.matrix_32, &rates_.matrix_64,
                         &rates_.matrix_tf32, &rates_.operations, &rates_.bandwidth}) {
      *rate *= speed;
    }
  };
  // All wait for the slowest, and the largest of n normal samples is near sqrt(2 ln n).
  scale(1 / (1 + rates_.speed_spread * std::sqrt(2 * std::log(ranks))));
  if (!make_target(cluster.device).ranks_share_cores) return;
  // CPU workers are dealt out evenly, and a node's share its cores.
  const int per_node = (ranks + cluster.nodes - 1) / cluster.nodes;
  for (size_t l = 0; l + 1 < levels_.size(); ++l)
    levels_[l].devices = levels_[l].devices / cluster.devices_per_node * per_node;
  const int threads = std::max(cluster.cores / per_node, 1);
  const double share = std::min(1.0, real(cluster.cores) / std::min(per_node, stage_ranks));
  scale(share * (1 + (threads - 1) * rates_.threading));
  levels_[0].bandwidth *= share;
  levels_[0].latency /= share;
  // Workers that take turns on a core lose its cache, and some time in waking.
  constexpr double kTakingTurns = 1.1;
  if (per_node > cluster.cores)
    floor_ = kTakingTurns * share / (real(cluster.cores) * cluster.nodes);
}

double Timing::matrix_rate(int64_t width) const {
  return width <= 2 ? rates_.matrix_16 : width == 4 ? rates_.matrix_32 : rates_.matrix_64;
}

// Short sides waste part of each tile, a shallow matmul spends its time filling and draining, and
// on average half of the last wave of tiles is idle. A deep matmul is split to make more tiles.
double Timing::matmul(const MatmulShape& shape, int64_t width) const {
  constexpr double kTileVolume = 128.0 * 128 * 4096;
  constexpr double kTileDepth = 4096;
  const auto& [batch, m, n, k] = shape;
  if (batch * m * n * k == 0) return 0;
  const double tiles = std::max(batch * m * n * std::max(k, kTileDepth) / kTileVolume, 1.0);
  const double waste = (1 + rates_.half_side / m + rates_.half_side / n + rates_.half_depth / k) *
                       (1 + rates_.processors / 2 / tiles);
  const double rate =
      width == 4 && rates_.matrix_tf32 > 0 ? rates_.matrix_tf32 : matrix_rate(width);
  return std::max(2 * batch * m * n * k * waste / rate,
                  batch * (m * k + k * n + m * n) * real(width) / rates_.bandwidth);
}

double Timing::attention(double flops, double keys, int64_t width) const {
  return flops * (1 + rates_.half_keys / std::max(keys, 1.0)) /
         (matrix_rate(width) * rates_.attention);
}

// A roofline with a round corner, since loads and arithmetic never overlap fully.
double Timing::loops(double bytes, double operations) const {
  const double moving = bytes / rates_.bandwidth;
  const double computing = operations / rates_.operations;
  return std::sqrt(moving * moving + computing * computing);
}

double Timing::call(const Call& call) const {
  const LibraryCallEntry* entry = entry_of(call);
  if (entry != nullptr && entry->seconds != nullptr) return launch() + entry->seconds(call, *this);
  return launch() + loops(real(memory_bytes(call)), operations_of(call.body));
}

// A ring is as fast as its slowest level. It leaves a node through the ports of all the members
// there, and its latency is that of a tree on each level.
double Timing::collective(TransferKind kind, double bytes, const AxisList& group) const {
  const double members = real(block_count(group));
  if (members == 1) return 0;
  double inner = 1;
  double latency = 0;
  double slowest = 0;  // Seconds a byte.
  for (const Level& level : levels_) {
    const double within =
        &level == &levels_.back() ? members : members_within(group, level.devices);
    if (within <= inner) continue;
    latency += level.latency * std::ceil(std::log2(within / inner));
    const bool direct = kind == TransferKind::kAllToAll || kind == TransferKind::kSend;
    const double share = direct ? (within - inner) / members : (members - 1) / members / inner;
    // A switch spares a ring's steps, of which a pair has none to spare.
    const bool in_switch = kind == TransferKind::kAllReduce && within > 2 * inner;
    slowest = std::max(slowest, share / level.bandwidth / (in_switch ? level.reduction : 1));
    inner = within;
  }
  return launch() + (kind == TransferKind::kAllReduce ? 2 : 1) * (latency + bytes * slowest);
}

double Timing::message(double bytes, int64_t from_rank, int64_t to_rank) const {
  const auto level = std::find_if(levels_.begin(), levels_.end() - 1, [&](const Level& each) {
    return from_rank / each.devices == to_rank / each.devices;
  });
  return launch() + level->latency + bytes / level->bandwidth;
}

double Timing::transfer(const Transfer& transfer) const {
  const auto bytes_of = [&](const TensorLayout& layout) {
    return real(size_of(transfer.dtype) * element_count(local_shape(layout, {})));
  };
  if (transfer.from_stage == transfer.to_stage) {
    const double bytes = std::max(bytes_of(transfer.from), bytes_of(transfer.to));
    // A bucket pays its launch and its latency once.
    return collective(transfer.kind, bytes, transfer.group) -
           (transfer.joins_next ? collective(transfer.kind, 0, transfer.group) : 0);
  }
  return message(bytes_of(transfer.to), int64_t{transfer.from_stage} * stage_ranks_,
                 int64_t{transfer.to_stage} * stage_ranks_);
}

}  // namespace shardwright::internal
