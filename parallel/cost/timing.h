// How long one kernel or one transfer takes.
#pragma once

#include "kernels/call_cost.h"
#include "parallel/cost/cluster.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// The arithmetic in a body, where a function such as exp counts as several.
double operations_of(const Compute& body);

// The cost model of a cluster, for a job of a given number of ranks. All figures are seconds.
class Timing final : public KernelTimes {
 public:
  // `stage_ranks` of the ranks compute at the same time.
  Timing(const Cluster& cluster, int ranks, int stage_ranks);

  double matmul(const MatmulShape& shape, int64_t width) const override;
  double attention(double flops, double keys, int64_t width) const override;
  double loops(double bytes, double operations) const override;
  double launch() const { return rates_.launch; }
  double call(const Call& call) const;

  // `bytes` is the larger end's on each rank.
  double collective(TransferKind kind, double bytes, const AxisList& group) const;
  double message(double bytes, int64_t from_rank, int64_t to_rank) const;
  double transfer(const Transfer& transfer) const;

  const Rates& rates() const { return rates_; }
  int64_t ranks_per_node() const { return levels_[0].devices; }
  // The least that a step can take if ranks are busy for `busy` seconds in all, and share cores.
  double shared_floor(double busy) const { return busy * floor_; }

 private:
  double matrix_rate(int64_t width) const;

  Rates rates_;
  std::vector<Level> levels_;
  int stage_ranks_;
  double floor_ = 0;
};

}  // namespace shardwright::internal
