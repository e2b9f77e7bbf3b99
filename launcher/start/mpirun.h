// Starting processes on a hostfile's hosts, through Open MPI's mpirun.
#pragma once

#include <functional>

#include "launcher/start/launch_environment.h"
#include "launcher/start/supervised_process.h"

namespace shardwright::internal {

// Starts one process for each slot, and is to be followed by a command. `scratch` is its
// supervisor's.
Arguments mpirun_on(const std::vector<Host>& hosts, const std::filesystem::path& scratch);

// For each of the site's hosts, why it could not run a worker of the job whose file is in `folder`,
// or else nothing. They are tried one by one, since mpirun starts on none if one fails.
std::vector<std::string> probe_hosts(const LaunchEnvironment& environment,
                                     const std::filesystem::path& folder,
                                     const std::function<void()>& poll);

}  // namespace shardwright::internal
