// Work on many files at once. On a network file system, most of it is waiting for the server.
#pragma once

#include <cstddef>
#include <functional>

#include "runtime/data/data_stamp.h"

namespace shardwright::internal {

// Calls `work` for each number below `count`, on several threads if there are many. If calls throw,
// this throws what the one with the lowest number did. Only the calling thread polls: `work` is
// given an empty function on the others.
void for_each_file(size_t count, const DataPoll& poll,
                   const std::function<void(size_t, const DataPoll&)>& work);

}  // namespace shardwright::internal
