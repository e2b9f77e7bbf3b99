// A plan's throughput, and its model FLOPs utilisation (MFU).
#pragma once

#include "parallel/cost/cluster.h"
#include "parallel/planned.h"

namespace shardwright::internal {

struct Throughput {
  int64_t batch = 1;  // Samples in a step.
  int64_t seq = 1;    // Tokens in a sample, or 1 for a graph with no tokens.
  double tokens_per_s = 0;
  // The matmul and attention FLOPs of one step on one device, forward and backward. Recomputation
  // and work that ranks repeat do not count, and causal attention counts as half.
  double model_flops = 0;
  double peak_flops = 0;  // In a second, of all the plan's devices together.
  // Whether that is a data sheet's peak. Otherwise it is the cluster's sustained matmul rate.
  bool is_data_sheet_peak = false;
  double mfu = 0;  // The model's FLOPs a second over that peak.
};

// For steps that each take `step_seconds` on `cluster`.
Throughput throughput_of(const Planned& planned, const Cluster& cluster, double step_seconds);

}  // namespace shardwright::internal
