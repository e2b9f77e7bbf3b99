// Starting processes on a hostfile's hosts, through Open MPI's mpirun.
#pragma once

#include <functional>

#include "launcher/start/launch_environment.h"
#include "launcher/start/supervised_process.h"

namespace shardwright::internal {

// Returns the mpirun arguments that start one process for each slot. The caller appends the
// command. `scratch` is the supervisor's folder.
Arguments mpirun_on(const std::vector<Host>& hosts, const std::filesystem::path& scratch);

// For each of the environment's hosts, returns why it could not run a worker of the job whose file
// is in `folder`, or "". Each host gets its own mpirun, since mpirun starts on none if one fails.
std::vector<std::string> probe_hosts(const LaunchEnvironment& environment,
                                     const std::filesystem::path& folder,
                                     const std::function<void()>& poll);

}  // namespace shardwright::internal
