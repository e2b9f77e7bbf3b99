// What this host, or the container that this process is in, has to give.
#pragma once

#include <cstdint>
#include <string>

namespace shardwright::internal {

std::string host_name();
int usable_cores();
int64_t usable_memory();

// The most that this process has held at once.
int64_t peak_resident_bytes();

}  // namespace shardwright::internal
