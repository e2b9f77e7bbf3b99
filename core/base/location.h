// Places in programs that are not C++, or that are read from a file.
#pragma once

#include <string_view>

#include "core/base/error.h"

namespace shardwright::internal {

// Keeps one copy of each file's name for as long as the process lives. Safe on any thread.
Location location_at(std::string_view file, int line);

}  // namespace shardwright::internal
