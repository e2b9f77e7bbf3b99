// The process between a launcher and its workers. A launcher that is killed can clean up nothing,
// so the supervisor does it for every kind of exit.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace shardwright::internal {

// Tells a worker its rank, where `mpirun` does not.
constexpr const char* kRankVariable = "SHARDWRIGHT_RANK";

struct SupervisorOptions {
  std::vector<std::string> command;
  int copies = 1;  // Each has its number in kRankVariable.
  std::filesystem::path scratch;
  int first_rank = 0;
  // The job's ranks if they use MPI, or else 0. They fill its tasks in order, and with several
  // tasks `scratch` has the job's file.
  int mpi_ranks = 0;
  int ranks_per_task = 1;
  int attempt = 0;
};

// Starts the command. Standard input is a socket to the launcher, on which the supervisor sends a
// message for each copy that ends, and which it shuts when all have. When the launcher shuts its
// end, or dies, the supervisor kills all its descendants, removes `scratch`, and returns.
void run_supervisor(const SupervisorOptions& options);

}  // namespace shardwright::internal
