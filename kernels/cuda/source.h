// The CUDA text of every call that no library runs. Needs no device.
#pragma once

#include "core/call.h"
#include "kernels/generate.h"

namespace shardwright::internal {

// True of kGenerated, kCopy and kScatterAdd.
bool has_cuda_source(const Call& call);
CudaSource cuda_source(const Call& call);
// That, and then the others that are worth timing against it; see `generate_cuda_ways`.
std::vector<CudaSource> cuda_ways(const Call& call);

// What such a call needs as its workspace from the device, where the plan gives it none.
int64_t cuda_scratch_bytes(const Call& call);

}  // namespace shardwright::internal
