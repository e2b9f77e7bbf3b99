// The command line.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/commands.h"
#include "launcher/cli/config.h"
#include "launcher/start/supervisor.h"
#include "launcher/worker/worker.h"

namespace shardwright::internal {

struct Flags {
  std::string command;
  JobFlags job;
  RunFlags run;
  TraceFlags trace;
  ExportFlags exported;
  bool json = false;
  PlanFlags plan;
  std::filesystem::path cluster_file = "cluster.toml";
  WorkerOptions worker;
  SupervisorOptions supervisor;
  std::string config;
  std::vector<ConfigEntry> from_config;  // Those that the command line did not override.
};

// Nothing if it has printed the help or the version instead. A bad one is a ValueError.
std::optional<Flags> parse_flags(int argc, char** argv);

}  // namespace shardwright::internal
