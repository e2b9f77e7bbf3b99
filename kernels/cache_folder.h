// Where the kernel cache is: the first folder in which no other user can change anything.
#pragma once

#include <sys/stat.h>

#include <filesystem>

namespace shardwright::internal {

// The folder of the cache's entries, which exists. It is `kernels-v1` in the first of these that is
// safe and can be written: $SHARDWRIGHT_CACHE, $XDG_CACHE_HOME/shardwright, ~/.cache/shardwright,
// /tmp/shardwright-cache-UID, and a temporary folder that goes with this process. It warns once of
// a folder that the environment names and that it passes over.
std::filesystem::path cache_folder();

// Whether it is a regular file of this user's, which no other can write.
bool is_own_file(const struct stat& status);

}  // namespace shardwright::internal
