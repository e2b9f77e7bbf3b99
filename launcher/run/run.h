// Where a job runs, and its face to the outside: the launcher of its workers, its folder, its
// status, and the requests that reach it. The trainer decides what happens in it.
#pragma once

#include <optional>

#include "launcher/os/exit_status.h"
#include "launcher/run/prometheus.h"
#include "launcher/run/requests.h"
#include "launcher/run/run_folder.h"
#include "launcher/start/launcher.h"

namespace shardwright::internal {

// The whole work of every scheduler's task but the first: it hosts workers until the job ends, and
// returns the job's exit status.
int follow_run(const LaunchEnvironment& environment, const RunSettings& settings,
               const std::function<void()>& poll);

// Used from one thread at a time. With no `out` it has no folder, and takes no requests.
class Run {
 public:
  // Takes the ports, and then the folder, which `require_free` has passed. Neither leaves anything
  // behind if it is refused. Then it waits for the other tasks, if there are any.
  Run(const LaunchEnvironment& environment, const RunSettings& settings,
      std::vector<int> stop_signals, std::function<void()> poll);
  ~Run();

  const RunSettings& settings() const { return settings_; }
  Launcher& launcher() { return launcher_; }
  Requests& requests() { return requests_; }
  RunStatus& status() { return status_; }
  bool has_folder() const { return folder_.has_value(); }
  RunFolder& folder() { return *folder_; }

  // Writes the plan into the folder. If the job ends before the first call returns, it counts as
  // refused for bad input.
  void show_plan(const Plan& plan, std::string description, int64_t steps);
  // Sets the phase. Once that is kRunning, a request to stop waits for a checkpoint.
  void enter(RunPhase phase, const std::string& why = "");
  bool is_training() const { return status_.phase() == RunPhase::kRunning; }
  void write_status();
  // Drops the metrics of later steps, which are about to be done again.
  void rewind(int64_t step);
  void record(const Metrics& metrics);
  // Records how it ended, lets the folder go, and answers those who wait for a checkpoint.
  void finish(RunPhase phase, const std::string& why, const SaveOutcome& last_saved);
  // The exit status of a run that ends in this phase.
  int exit_status(RunPhase phase) const;

  // Ends the workers if a request to stop cannot wait for a checkpoint.
  void abort_if_asked();
  // Sleeps for that long, unless the job is ended meanwhile.
  void pause(Seconds time);

 private:
  CoordinatorHooks hooks();
  std::string status_json();

  RunSettings settings_;
  RunStatus status_;
  Requests requests_;
  Launcher launcher_;
  std::optional<MetricsServer> metrics_server_;
  std::optional<RunFolder> folder_;
  Clock::time_point next_status_;
};

}  // namespace shardwright::internal
