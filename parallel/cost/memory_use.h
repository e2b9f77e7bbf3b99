// What a rank's arena holds, by kind and over time.
#pragma once

#include <array>

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// Weights include their gathered and 16-bit copies. Activations are what one task saves for
// another.
constexpr std::array<std::string_view, 5> kMemoryKinds = {"weights", "optimizer", "gradients",
                                                          "activations", "temporaries"};
using BytesByKind = std::array<int64_t, kMemoryKinds.size()>;

struct MemoryUse {
  int stage = 0;
  int64_t arena_bytes = 0;
  // What is alive when most is. The rest of the arena is gaps, and slots that are then free.
  BytesByKind peak = {};
  // The peak within each entry of the program's order.
  std::vector<BytesByKind> by_entry;
};

// The memory use of the rank with the largest arena.
MemoryUse fullest_memory_use(const PlanData& plan);

}  // namespace shardwright::internal
