// A temporary worker group, for `doctor` and `calibrate`. It starts as `train`'s does, but has no
// run's folder.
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

  // Ends any earlier workers, and starts `count` new ones.
  WorkerGroup& start(int count) const {
    return launcher.start(count, device, is_local ? "" : folder / "logs");
  }
};

// Calls `work` and returns its exit status. Under a scheduler only the first task calls it, and the
// others host workers. `what` names the work in messages.
int with_temporary_workers(const JobFlags& flags, RunSettings settings, const std::string& what,
                           const std::function<int(const TemporaryWorkers&)>& work);

}  // namespace shardwright::internal
