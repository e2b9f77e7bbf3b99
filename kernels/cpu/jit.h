// Generated calls as machine code for this host.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/device/call.h"
#include "core/device/device.h"

namespace shardwright::internal {

// Runs a function once for each number in [0, tasks), on any threads, and returns when all are
// done.
using ParallelFor = std::function<void(int64_t tasks, const std::function<void(int64_t)>&)>;

// One kernel for each call, compiled by the host's C compiler or found in the disk cache. The
// kernels launch their tasks through `parallel_for`; their results do not depend on how it spreads
// them. Throws an Error if the compiler is missing or fails.
std::vector<std::shared_ptr<Kernel>> compile_for_cpu(std::span<const Call* const> generated_calls,
                                                     ParallelFor parallel_for);

}  // namespace shardwright::internal
