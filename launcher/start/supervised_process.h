// A command that runs under a supervisor, so that nothing of it outlives this object or this
// process.
#pragma once

#include <functional>
#include <future>
#include <string>
#include <vector>

#include "launcher/os/process.h"
#include "launcher/rpc/endpoint.h"
#include "launcher/start/supervisor.h"
#include "launcher/worker/worker.h"

namespace shardwright::internal {

using Arguments = std::vector<std::string>;

struct SupervisedCommand {
  std::filesystem::path program;  // The `shardwright` program.
  SupervisorOptions supervisor;
  std::filesystem::path log;  // Its output is added to this.
  // Prefixes of the environment variables that it does not get.
  std::vector<std::string> without = {};
  bool is_whole_job_here = false;  // No worker is on another host.
};

// The variables by which this process's own launcher would take the command for one of its tasks.
std::vector<std::string> launcher_variables();

Arguments worker_command(const std::filesystem::path& program, const WorkerOptions& options);

class SupervisedProcess {
 public:
  // Calls `lose` on another thread for each process that ends, with how it did and the output.
  SupervisedProcess(const SupervisedCommand& command, std::function<void(const std::string&)> lose);
  // Kills what is left, and returns when every process has gone.
  ~SupervisedProcess();

  // Waits up to `limit`, and says whether all the processes have ended by themselves.
  bool wait_for(Seconds limit) const;

 private:
  FileHandle socket_;  // To the supervisor.
  pid_t supervisor_ = 0;
  std::future<void> watcher_;
};

}  // namespace shardwright::internal
