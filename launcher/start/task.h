// What each of a scheduler's tasks does: it starts and ends its workers as the coordinator says.
#pragma once

#include <functional>

#include "launcher/rpc/endpoint.h"
#include "launcher/start/launch_environment.h"

namespace shardwright::internal {

struct TaskOptions {
  LaunchEnvironment environment;
  std::filesystem::path folder;  // That of the job's file, and of `logs/`.
  Seconds start_timeout;
  Seconds hang_timeout;
  // Called while it waits for the coordinator; `rival` if another launch has the folder. Either may
  // throw.
  std::function<void()> poll = [] {};
  std::function<void()> rival = [] {};
};

// Returns the job's exit status. It is an Error not to find the coordinator, or to lose it. All but
// the first task, which is also the coordinator, pass on the signals that ask a job to stop.
int serve_task(const TaskOptions& options);

}  // namespace shardwright::internal
