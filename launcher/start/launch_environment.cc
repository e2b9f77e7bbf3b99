#include "launcher/start/launch_environment.h"

#include <absl/strings/numbers.h>
#include <fmt/format.h>
#include <unistd.h>
#include <xxhash.h>

#include "core/base/error.h"
#include "core/io/shared_library.h"
#include "kernels/cache.h"
#include "launcher/os/process.h"
#include "launcher/worker/gpus.h"
#include "parallel/plan.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr double kLongestTimeout = 1e6;

fs::path find_worker_program(const fs::path& program) {
  if (!program.empty()) {
    if (access(program.c_str(), X_OK) == 0) return fs::absolute(program);
    throw ValueError(fmt::format("the workers' program {} cannot be run", program.string()));
  }
  const fs::path installed = installation() / "bin/shardwright";
  if (access(installed.c_str(), X_OK) == 0) return installed;
  if (auto found = find_program("shardwright", running_executable().parent_path())) return *found;
  throw ValueError(
      fmt::format("the workers' program is not {}, nor beside this executable, nor on PATH. Name "
                  "it in LaunchOptions::program.",
                  installed.string()));
}

int number_in(const char* name, int low, int high) {
  const std::string text = variable(name).value_or("");
  int number = 0;
  if (absl::SimpleAtoi(text, &number) && number >= low && number <= high) return number;
  throw ValueError(
      fmt::format("${} must be a number from {} to {}, not \"{}\"", name, low, high, text));
}

std::string text_in(const char* name) { return variable(name).value_or("0"); }

SchedulerTask numbered(std::string scheduler, std::string launch, const char* count,
                       const char* number, const char* local_number) {
  SchedulerTask task{std::move(scheduler), std::move(launch)};
  task.count = number_in(count, 1, kMaxDevices);
  task.number = number_in(number, 0, task.count - 1);
  if (variable(local_number)) task.local_number = number_in(local_number, 0, task.count - 1);
  return task;
}

// mpirun comes first, since it may itself run under either of the others.
std::optional<SchedulerTask> find_task() {
  if (variable("OMPI_COMM_WORLD_SIZE")) {
    const std::string key =
        text_in("PMIX_NAMESPACE") + text_in("OMPI_MCA_orte_precondition_transports");
    SchedulerTask task =
        numbered("mpirun", fmt::format("mpirun-{:016x}", XXH3_64bits(key.data(), key.size())),
                 "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK");
    task.one_host = variable("OMPI_COMM_WORLD_LOCAL_SIZE") == std::to_string(task.count);
    return task;
  }
  // SLURM_NTASKS would not do, since a batch script, which is one process, has that too.
  if (variable("SLURM_STEP_NUM_TASKS")) {
    SchedulerTask task =
        numbered("Slurm",
                 fmt::format("slurm-{}.{}.{}", text_in("SLURM_JOB_ID"), text_in("SLURM_STEP_ID"),
                             text_in("SLURM_RESTART_COUNT")),
                 "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID");
    task.one_host = variable("SLURM_STEP_NUM_NODES") == "1";
    return task;
  }
  if (!variable("SHARDWRIGHT_TASKS")) return std::nullopt;
  return numbered("Kubernetes", "job-" + text_in("SHARDWRIGHT_LAUNCH"), "SHARDWRIGHT_TASKS",
                  "JOB_COMPLETION_INDEX", "");
}

void check_settings(const RunSettings& settings) {
  const auto require = [](bool holds, const char* rule) {
    if (!holds) throw ValueError(rule);
  };
  for (const int port : {settings.port, settings.metrics_port.value_or(0)})
    require(port >= 0 && port <= UINT16_MAX, "a port is from 0 to 65535");
  for (const auto& timeout : {settings.hang_timeout, settings.start_timeout}) {
    require(!timeout || (*timeout >= 1 && *timeout <= kLongestTimeout),
            "a timeout is from 1 to 1000000 seconds");
  }
  require(settings.save_every >= 0 && settings.keep_last >= 0,
          "save_every and keep_last must not be negative");
  require(settings.hostfile.empty() || !settings.local, "a local job takes no hostfile");
}

}  // namespace

LaunchEnvironment find_environment(const RunSettings& settings, const fs::path& program) {
  check_settings(settings);
  cache_limit();  // This throws for a bad cache limit before there is a run.
  LaunchEnvironment environment{find_worker_program(program)};
  if (!settings.local) environment.task = find_task();
  if (environment.task && environment.task->count == 1) environment.task.reset();
  if (settings.hostfile.empty()) return environment;
  if (environment.task) {
    throw ValueError(
        fmt::format("{} has started {} tasks, which are the job's hosts, so it takes "
                    "no hostfile",
                    environment.task->scheduler, environment.task->count));
  }
  environment.hosts = read_hostfile(settings.hostfile);
  return environment;
}

void check_environment(const LaunchEnvironment& environment, int ranks, DeviceKind device) {
  if (!environment.hosts.empty()) {
    place_ranks(environment.hosts, ranks);
    find_mpirun();
    return;
  }
  const int tasks = environment.task ? environment.task->count : 1;
  if (ranks % tasks != 0) {
    throw ValueError(
        fmt::format("{} started {} tasks, but the job has {} device(s). Each task runs "
                    "the same number of workers, one or more.",
                    environment.task->scheduler, tasks, ranks));
  }
  const int here = ranks / tasks;
  if (here > kMaxLocalWorkers) {
    throw ValueError(fmt::format("the job has {} devices, and one host runs at most {} workers",
                                 ranks, kMaxLocalWorkers));
  }
  if (!environment.task) require_devices(device, ranks);
}

fs::path find_mpirun() {
  if (auto found = find_program("mpirun")) return *found;
  throw ValueError("a hostfile needs Open MPI's mpirun, which is not on PATH");
}

}  // namespace shardwright::internal
