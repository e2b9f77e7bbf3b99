// Starts a job's workers on this host, and sees that none outlives it.
#pragma once

#include <filesystem>
#include <future>
#include <string>
#include <vector>

#include "launcher/hub.h"
#include "launcher/process.h"
#include "parallel/plan_data.h"

namespace shardwright::internal {

constexpr int kMaxLocalWorkers = 256;

// How to start the workers of one plan.
struct LocalLaunch {
  std::filesystem::path program;
  std::filesystem::path mpirun;  // Empty where the ranks need no MPI.
};

// Starts nothing. It is a ValueError if this host lacks the GPUs or the programs. An empty
// `program` is found as LaunchOptions says.
LocalLaunch prepare_local_launch(const PlanData& plan, const std::filesystem::path& program);

// The threads of each of `workers` workers that share this host.
int threads_per_worker(int workers);

class LocalWorkers {
 public:
  // Starts a worker for each of the hub's ranks. With no folder for the logs, they are temporary.
  LocalWorkers(Hub& hub, const LocalLaunch& launch, std::filesystem::path logs);
  // Returns when every process has gone.
  ~LocalWorkers();

 private:
  // A private, temporary folder.
  struct Scratch {
    Scratch();
    Scratch(const Scratch&) = delete;
    Scratch& operator=(const Scratch&) = delete;
    ~Scratch();

    std::filesystem::path path;
  };

  void watch(const std::filesystem::path& log);

  Hub& hub_;
  Scratch scratch_;
  FileHandle socket_;  // To the keeper.
  pid_t keeper_ = 0;
  std::future<void> watcher_;  // Ready when the keeper's children have all ended.
};

}  // namespace shardwright::internal
