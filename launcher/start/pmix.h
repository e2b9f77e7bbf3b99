// The PMIx server through which CPU workers find each other. A local job is one task. With a
// scheduler's own server, MPI could start only once in a launch, and not at all on Kubernetes.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace shardwright::internal {

struct PmixOptions {
  int ranks = 1;
  int ranks_per_task = 1;  // The last task may have fewer.
  int task = 0;
  std::filesystem::path scratch;
  // Waits, and returns every task's data for that round. It is called on a thread of its own.
  std::function<std::string(int round, const std::string& data)> gather =
      [](int /*round*/, const std::string& data) { return data; };

  int tasks() const { return (ranks + ranks_per_task - 1) / ranks_per_task; }
};

// Call it at most once in a process. The server runs until the process exits.
void start_pmix(const PmixOptions& options);

// The environment variables that one of this task's ranks needs to find the server.
std::map<std::string, std::string> pmix_environment(int rank);

}  // namespace shardwright::internal
