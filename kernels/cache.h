// Compiled kernels on disk, shared by all of a user's processes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>

namespace shardwright::internal {

// In bytes: $SHARDWRIGHT_CACHE_SIZE, or else 1 GiB. One that is no size is a ValueError.
int64_t cache_limit();

// The cache's file for `key`, which must hold all that the contents depend on: source, compiler,
// flags and target. If the file is absent or damaged, `produce` is first called to write it at a
// temporary path. Of the threads and processes that ask at once, one produces and the rest wait.
// No other user can write the file, and it is not evicted in the next ten minutes.
std::filesystem::path cached_file(
    std::string_view key, std::string_view suffix,
    const std::function<void(const std::filesystem::path& temporary)>& produce);

}  // namespace shardwright::internal
