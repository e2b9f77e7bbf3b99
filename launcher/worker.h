// A worker process: one rank, which does what its coordinator commands.
#pragma once

#include <filesystem>
#include <string>

namespace shardwright::internal {

struct WorkerOptions {
  std::string coordinator;  // Its address. The token and the rank are in the environment.
  std::filesystem::path logs;
  bool under_mpirun = false;
};

// Returns when it is dismissed. If it loses the coordinator, it ends the process at once, since it
// may be in a collective that will never finish.
void run_worker(const WorkerOptions& options);

}  // namespace shardwright::internal
