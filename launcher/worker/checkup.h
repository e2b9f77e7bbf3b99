// What `doctor` asks of a worker.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "core/device/device.h"

namespace shardwright::internal {

// Returns facts that should be the same on every host of a job. A fact that begins with kUnusable
// is a problem even if all hosts share it.
std::map<std::string, std::string> host_facts(bool cuda);
constexpr std::string_view kUnusable = "unusable: ";

// The seconds of the quickest of a few all-reduces within group number `group`. A wrong sum is an
// Error.
double time_all_reduce(Device& device, Communicator& communicator, int group, int64_t members,
                       int64_t bytes);

}  // namespace shardwright::internal
