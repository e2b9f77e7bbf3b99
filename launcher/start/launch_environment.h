// Where a job's workers will run: on this host, on listed hosts, or in a scheduler's tasks.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/device/device_choice.h"
#include "launcher/run/run_settings.h"
#include "launcher/start/hostfile.h"

namespace shardwright::internal {

constexpr int kMaxLocalWorkers = 256;

// One of the processes that a scheduler started together, as its environment says.
struct SchedulerTask {
  std::string scheduler;  // "Slurm", "mpirun" or "Kubernetes".
  std::string launch;     // An id that all tasks of this launch share, and no others.
  int number = 0;
  int count = 1;
  int local_number = 0;  // Its number among the tasks of its host.
  bool one_host = false;
};

struct LaunchEnvironment {
  std::filesystem::path program;
  std::vector<Host> hosts = {};
  std::optional<SchedulerTask> task = {};

  bool is_local() const { return hosts.empty() && !task; }
  // How many workers it suggests; 0 if it is local.
  int size() const { return task ? task->count : slots_of(hosts); }
};

// Settings that make no sense are a ValueError. An empty `program` is found as LaunchOptions says.
LaunchEnvironment find_environment(const RunSettings& settings,
                                   const std::filesystem::path& program);

// Throws unless the environment can run these workers, as far as this host can tell. On several
// hosts, each worker checks its own GPUs.
void check_environment(const LaunchEnvironment& environment, int ranks, DeviceKind device);

// Throws a ValueError if mpirun is not on PATH.
std::filesystem::path find_mpirun();

}  // namespace shardwright::internal
