// The CUDA text of every call that no library runs. Needs no device.
#pragma once

#include "core/device/call.h"
#include "kernels/generate.h"

namespace shardwright::internal {

// Whether the call always runs as CUDA text of our own: it is generated, a copy, or has a
// handwritten kernel that is not a fallback.
bool has_cuda_source(const Call& call);
// The text of such a call, or the fallback of one that a vendor's library has refused.
CudaSource cuda_source(const Call& call);
// The text of `cuda_source`, and then the variants that autotuning times against it; see
// `generate_cuda_variants`.
std::vector<CudaSource> cuda_variants(const Call& call);

// The scratch memory that a handwritten kernel needs from the device, or 0 if the plan's workspace
// is enough.
int64_t cuda_scratch_bytes(const Call& call);

}  // namespace shardwright::internal
