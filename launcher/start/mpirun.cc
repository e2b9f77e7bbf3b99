#include "launcher/start/mpirun.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <fstream>

#include "core/io/files.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr size_t kProbesAtOnce = 64;
constexpr Seconds kProbeLimit(8);

// ssh starts a process with none of this one's variables.
bool is_forwarded(const std::string& name) {
  const auto begins = [&](const char* prefix) { return name.starts_with(prefix); };
  return name != "SHARDWRIGHT_TOKEN" &&
         std::ranges::any_of(std::array{"SHARDWRIGHT_", "NCCL_", "CUDNN_", "CUBLAS", "UCX_", "FI_",
                                        "LD_LIBRARY_PATH"},
                             begins);
}

// Runs the program on one host, and looks for the job's file there.
class HostCheck {
 public:
  HostCheck(const fs::path& program, const Host& host, const fs::path& folder) : folder_(folder) {
    Arguments command = mpirun_on({{host.name, 1}}, scratch_.path());
    command.insert(command.end(),
                   {"/bin/sh", "-c", R"("$0" --version && if test -e "$1"; then echo shared; fi)",
                    program, folder / kJobFile});
    supervised_.emplace(
        SupervisedCommand{program, {command, 1, scratch_.path()}, scratch_.path() / "log"},
        [](const std::string& /*what*/) {});
  }

  bool wait_for(Seconds limit) const { return supervised_->wait_for(limit); }

  std::string problem() const {
    if (!wait_for({}))
      return fmt::format("cannot be reached: no answer in {:g} seconds", kProbeLimit.count());
    constexpr std::string_view kName = "shardwright ";
    std::string complaint;
    std::string its_version;
    bool shared = false;
    std::ifstream log(scratch_.path() / "log");
    for (std::string line; std::getline(log, line);) {
      if (line.ends_with('\r')) line.pop_back();
      if (line.starts_with(kName)) its_version = line.substr(kName.size());
      shared = shared || line == "shared";
      const bool is_noise =
          line.find_first_not_of("- ") == std::string::npos || line.starts_with("Warning");
      if (complaint.empty() && !is_noise) complaint = line;
    }
    if (its_version.empty()) return "cannot be reached, or cannot run the program: " + complaint;
    if (its_version != version())
      return fmt::format("runs Shardwright {}, and this host runs {}", its_version, version());
    return shared ? "" : fmt::format("does not share the folder {}", folder_.string());
  }

 private:
  fs::path folder_;
  TemporaryFolder scratch_;
  std::optional<SupervisedProcess> supervised_;
};

}  // namespace

Arguments mpirun_on(const std::vector<Host>& hosts, const fs::path& scratch) {
  std::string lines;
  for (const Host& host : hosts) lines += fmt::format("{} slots={}\n", host.name, host.slots);
  write_atomically(scratch / "hosts", lines);
  // Ranks are not bound to cores, since a bound rank would keep to one core whatever its number of
  // threads.
  Arguments command = {find_mpirun(),        "-n",        std::to_string(slots_of(hosts)),
                       "--oversubscribe",    "--bind-to", "none",
                       "--allow-run-as-root"};
  // With no tree spawn, only this host needs to be able to log in to the others.
  for (const char* on :
       {"mpi_yield_when_idle", "plm_rsh_no_tree_spawn", "orte_keep_fqdn_hostnames"})
    command.insert(command.end(), {"--mca", on, "1"});
  command.insert(command.end(), {"--hostfile", scratch / "hosts", "--map-by", "slot"});
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    if (is_forwarded(name)) command.insert(command.end(), {"-x", name});
  }
  return command;
}

std::vector<std::string> probe_hosts(const LaunchEnvironment& environment, const fs::path& folder,
                                     const std::function<void()>& poll) {
  std::vector<std::string> problems;
  while (problems.size() < environment.hosts.size()) {
    std::deque<HostCheck> probes;
    for (size_t i = problems.size(); i < environment.hosts.size() && probes.size() < kProbesAtOnce;
         ++i)
      probes.emplace_back(environment.program, environment.hosts[i], folder);
    const auto deadline = Clock::now() + kProbeLimit;
    for (const HostCheck& probe : probes) {
      while (!probe.wait_for(Seconds(0.05)) && Clock::now() < deadline) poll();
      problems.push_back(probe.problem());
    }
  }
  return problems;
}

}  // namespace shardwright::internal
