// The CUDA kernels that are written by hand, because no tensor expression schedules them well. None
// uses atomics, so each result repeats bit for bit. Making their text needs no device.
#pragma once

#include "core/device/call.h"
#include "kernels/generate.h"

namespace shardwright::internal {

struct Handwritten {
  CudaSource source;
  int64_t workspace_bytes = 0;
};

// The handwritten kernel of one library call. A source in this folder defines
// `HandwrittenEntry some_name() {`, which the build finds; see kernels/table.h.
struct HandwrittenEntry {
  CallKind kind;
  Handwritten (*write)(const Call& call);
  // Whether it runs only the calls that a vendor's library refuses. Such kernels use no tensor
  // cores.
  bool is_fallback = false;
};

const std::vector<HandwrittenEntry>& handwritten_kernels();

// A scatter-add takes its ids in chunks, each as large as these limits allow. Its workspace is 16
// bytes for each id of a chunk, and the partial sums.
struct ScatterLimits {
  int64_t ids = int64_t{1} << 20;
  int64_t partial_sum_bytes = int64_t{16} << 20;
};
Handwritten handwritten_scatter_add(const Call& call, ScatterLimits limits = {});

// A one-dimensional launch. More blocks than a GPU can launch are a ValueError that names the call.
CudaLaunch launch_of(const Call& call, std::string entry, int64_t blocks, int64_t threads);

inline int64_t blocks_for(int64_t items, int64_t per_block) {
  return (items + per_block - 1) / per_block;
}

}  // namespace shardwright::internal
