// Autotuning: chooses among the variants of a kernel by timing them, once.
#pragma once

#include <functional>
#include <optional>
#include <string_view>

namespace shardwright::internal {

// The number, below `count`, of the fastest variant. They are in the order of a library's own
// preference, and one must be clearly faster to displace an earlier one. `time` gives nothing for a
// variant that does not work; if none does, the answer is 0.
//
// The answer is stored in the kernel cache under `key`, which must name the device, the library and
// the call. So workers that share a cache choose alike, and round alike.
size_t fastest_variant(std::string_view key, size_t count,
                       const std::function<std::optional<double>(size_t)>& time);

}  // namespace shardwright::internal
