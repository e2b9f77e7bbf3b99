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

// A scatter-add takes its ids in chunks, each as large as these limits allow. Its workspace is 16
// bytes for each id of a chunk, and the partial sums.
struct ChunkLimits {
  int64_t ids = int64_t{1} << 20;
  int64_t partial_sum_bytes = int64_t{16} << 20;
};
Handwritten handwritten_scatter_add(const Call& call, ChunkLimits limits = {});

// These run a call that cuBLASLt or cuDNN has refused. They use no tensor cores.
//
// A matmul or a convolution has a workspace of at most 16 MiB.
Handwritten handwritten_matmul(const Call& call);
Handwritten handwritten_convolution(const Call& call);
// Attention needs no workspace, and its gradient one float32 for each query of each head.
Handwritten handwritten_attention(const Call& call);

// A one-dimensional launch. More blocks than a GPU can launch are a ValueError that names the call.
CudaLaunch launch_of(const Call& call, std::string entry, int64_t blocks, int64_t threads);

inline int64_t blocks_for(int64_t items, int64_t per_block) {
  return (items + per_block - 1) / per_block;
}

}  // namespace shardwright::internal
