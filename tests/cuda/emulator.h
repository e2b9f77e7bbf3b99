// Calls that run in the emulator, on host memory.
#pragma once

#include <memory>

#include "core/device/device.h"
#include "kernels/generate.h"
#include "tests/fake_gpu/emulator.h"

namespace shardwright::internal {

using fake_gpu::can_emulate;

// Runs the call's `cuda_source`.
std::shared_ptr<Kernel> emulate(const Call& call);
// The same for another of its sources.
std::shared_ptr<Kernel> emulate(const Call& call, CudaSource source);

}  // namespace shardwright::internal
