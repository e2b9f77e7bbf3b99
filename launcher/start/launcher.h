// Starts a job's workers in its launch environment, as often as it is asked, and sees that none
// outlives it.
#pragma once

#include <future>
#include <memory>

#include "launcher/os/exit_status.h"
#include "launcher/rpc/coordinator_server.h"
#include "launcher/start/supervised_process.h"
#include "launcher/start/task.h"

namespace shardwright::internal {

// The options for `serve_task`, with the timeouts that the settings give or imply.
TaskOptions task_options(const LaunchEnvironment& environment, const RunSettings& settings);

// Used from one thread at a time. Under a scheduler, only the first task has a Launcher.
class Launcher {
 public:
  // Opens the coordinator server. `poll` is called about every 50 ms by the calls that wait, those
  // of its worker groups too.
  Launcher(LaunchEnvironment environment, const RunSettings& settings, CoordinatorHooks hooks,
           std::function<void()> poll);
  // Ends the workers, and then the other tasks.
  ~Launcher();

  const LaunchEnvironment& environment() const { return environment_; }
  CoordinatorServer& coordinator_server() { return coordinator_server_; }
  // The address on which the server listens, with no port.
  const std::string& host() const { return host_; }
  JobFile job_file() const { return {coordinator_server_.endpoint(), launch_}; }

  // Unless the environment is local, the job's file must be in the settings' `out` before the
  // functions below are called.

  // Waits until every task has joined, if there are tasks. With `min_devices`, tasks that are late
  // count as lost, and `start` then throws a Fault.
  void wait_for_tasks();
  // Ends any earlier workers, and returns when all the new ones have said hello. With no folder for
  // the logs, they are temporary.
  WorkerGroup& start(int ranks, DeviceChoice device, const std::filesystem::path& logs,
                     bool deterministic = false);
  // Ends the workers, and returns when those of this host have gone.
  void end_workers();
  // Call it after a Fault or a failed start, with no workers running. It tries every host or task
  // again, those lost earlier too, warns of each that is lost, and says how many of the `wanted`
  // ranks can start now. `wanted` is the job's full size. `start` then takes any count up to the
  // answer.
  int usable_devices(int wanted);
  // Whether `usable_devices` found that a host or a task of the last attempt was lost, even if
  // another has taken its place.
  bool has_lost_host() const { return has_lost_host_; }
  void leave_out(const std::string& host);

  // Throws if the job has been ended.
  void poll();
  // Sets the status with which the other tasks will exit.
  void set_exit_status(int status) { exit_status_ = status; }

 private:
  void begin(const std::filesystem::path& logs);
  void begin_in_tasks();
  int usable_in_tasks(int wanted);
  // Those of `hosts` that can run a worker. A sentence on each of the others is added to
  // `problems`.
  std::vector<Host> sound_hosts(const std::vector<Host>& hosts, std::vector<std::string>& problems);
  void look_for_lost_hosts();
  std::string examine_failed_start(const std::string& why, int ranks);

  LaunchEnvironment environment_;
  std::vector<Host> hosts_;  // The environment's hosts that the next start may use.
  int ranks_per_task_ =
      0;  // The ranks of a task when the job has its full size. `usable_devices` sets it.
  std::vector<Host> hosts_in_use_;
  bool has_lost_host_ = false;
  Clock::time_point next_look_;
  RunSettings settings_;
  std::function<void()> poll_;
  std::string launch_;
  std::string host_;
  CoordinatorServer coordinator_server_;
  std::future<void> own_task_;
  int exit_status_ = kExitFailed;

  std::shared_ptr<WorkerGroup> worker_group_;
  DeviceChoice device_;
  bool deterministic_ = false;
  std::optional<TemporaryFolder> scratch_;
  std::optional<SupervisedProcess> supervised_;
};

}  // namespace shardwright::internal
