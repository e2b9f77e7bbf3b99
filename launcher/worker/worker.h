// A worker process: one rank, which does what its coordinator commands.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace shardwright::internal {

struct WorkerOptions {
  std::filesystem::path job;  // The folder of the job's file.
  std::string launch;         // The launch id that the job's file must have.
  std::filesystem::path logs;
  int attempt = 0;
  int ranks = 1;
  // The seconds to wait for a coordinator that does not answer; 0 for no limit.
  double patience = 0;
  // Under mpirun, a worker gets its rank from mpirun's variables. A supervisor gives only the
  // worker's number among its own children, to which the first ranks below are added.
  bool under_mpirun = false;
  int siblings = 1;
  int first_rank = 0;
  int first_local_rank = 0;
  // What it must know of the job before the plan comes.
  bool device_by_default = false;
  bool deterministic = false;
  std::vector<std::string> python_packages = {};  // Those of the script that launched it.
};

// Returns when it is dismissed. If it loses the coordinator, it ends the process at once, since it
// may be in a collective that will never finish.
void run_worker(const WorkerOptions& options);

}  // namespace shardwright::internal
