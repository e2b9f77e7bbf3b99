// Runs CUDA text on the host, to check the text itself and not only the nest that it came from.
#pragma once

#include <memory>

#include "core/device.h"
#include "kernels/generate.h"

namespace shardwright::internal {

// A host that runs a bundle may have no C++ compiler.
bool can_emulate();

// Compiles the call's `cuda_source` as C++. A block's threads take turns between barriers and
// shuffles, so a missing barrier gives wrong numbers. A misaligned access traps.
std::shared_ptr<Kernel> emulate(const Call& call);
// The same for another of its sources.
std::shared_ptr<Kernel> emulate(const Call& call, CudaSource source);

}  // namespace shardwright::internal
