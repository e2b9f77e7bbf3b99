// A call's memory traffic, from its views and its body alone. The CUDA module uses this in place of
// `memory_bytes`, since it does not link the table of library calls.
#pragma once

#include <cstdint>

#include "core/device/call.h"

namespace shardwright::internal {

// Each element counts once, and at most `most_written` bytes of each output do.
int64_t operand_bytes(const Call& call, int64_t most_written = INT64_MAX);

}  // namespace shardwright::internal
