// Workers that start as `train`'s would, but for no run.
#pragma once

#include "launcher/cli/commands.h"
#include "launcher/start/launcher.h"

namespace shardwright::internal {

struct TemporaryWorkers {
  Launcher& launcher;
  std::filesystem::path folder;  // A temporary one that all hosts share.
  DeviceChoice device;
  int ranks;
  bool is_local;
  bool is_listed;  // Whether the hosts are a hostfile's.

  // Ends any earlier workers.
  WorkerGroup& start(int count) const {
    return launcher.start(count, device, is_local ? "" : folder / "logs");
  }
};

// Returns what `work` does, which only a scheduler's first task runs. `what` names it in messages.
int with_temporary_workers(const JobFlags& flags, RunSettings settings, const std::string& what,
                           const std::function<int(const TemporaryWorkers&)>& work);

}  // namespace shardwright::internal
