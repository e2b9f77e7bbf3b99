// The CUDA text of every call that no library runs. Needs no device.
#pragma once

#include "core/device/call.h"
#include "kernels/generate.h"

namespace shardwright::internal {

// True of kGenerated, kCopy and kScatterAdd, which always run as CUDA text of our own.
bool has_cuda_source(const Call& call);
// For those, and for a matmul, attention or convolution that its library has refused.
CudaSource cuda_source(const Call& call);
// That, and then the others that are worth timing against it; see `generate_cuda_variants`.
std::vector<CudaSource> cuda_variants(const Call& call);

// What such a call needs as its workspace from the device, or 0 if the plan's is enough.
int64_t cuda_scratch_bytes(const Call& call);

}  // namespace shardwright::internal
