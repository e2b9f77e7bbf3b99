// The PMIx server through which a task's CPU workers find the other tasks'. With the scheduler's
// own, MPI could start only once in a launch, and not at all on Kubernetes.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace shardwright::internal {

struct PmixOptions {
  int task = 0;
  int tasks = 0;
  int workers = 1;  // Of each task.
  std::filesystem::path scratch;
  // Waits, and returns every task's data for that round. It is called on a thread of its own.
  std::function<std::string(int round, const std::string& data)> gather;
};

// Once in a process. It serves until the process exits.
void start_pmix(const PmixOptions& options);

// For the task's worker of that number, counted from 0.
std::map<std::string, std::string> pmix_environment(int worker);

}  // namespace shardwright::internal
