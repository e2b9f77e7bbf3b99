// `doctor`: starts workers as `train` would, and examines their hosts.
#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <numeric>

#include "launcher/cli/commands.h"
#include "launcher/cli/findings.h"
#include "launcher/cli/temporary_workers.h"
#include "launcher/rpc/wire.h"
#include "launcher/start/mpirun.h"
#include "launcher/worker/checkup.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using Groups = std::vector<std::vector<int>>;

constexpr int64_t kCpuBytes = 8 << 20;
constexpr int64_t kCudaBytes = 256 << 20;
constexpr double kHangSeconds = 20;

class Examination {
 public:
  Examination(WorkerGroup& worker_group, bool cuda, Findings& findings)
      : worker_group_(worker_group), cuda_(cuda), findings_(findings) {}

  void run() {
    if (!gather_facts() || worker_group_.ranks() == 1) return;
    Groups all = {std::vector<int>(worker_group_.ranks())};
    std::iota(all[0].begin(), all[0].end(), 0);
    findings_.all_reduce = measure(all)[0];

    Groups by_host;
    for (const size_t host : reached_) by_host.push_back(findings_.hosts[host].ranks);
    const std::vector<double> rates = measure(by_host);
    for (size_t i = 0; i < reached_.size(); ++i) findings_.hosts[reached_[i]].within = rates[i];

    // Each host is paired with both its neighbours in a ring. The pairs are measured in up to three
    // rounds, so that no host is in two pairs at once.
    const size_t count = reached_.size();
    std::array<std::vector<size_t>, 3> rounds;
    for (size_t i = 0; i < (count > 2 ? count : count - 1); ++i)
      rounds[i + 1 == count && count % 2 == 1 ? 2 : i % 2].push_back(i);
    for (const std::vector<size_t>& firsts : rounds) measure_pairs(firsts);
  }

 private:
  // Returns false if some host cannot run a job at all.
  bool gather_facts() {
    rpc::Command command;
    command.mutable_examine()->set_cuda(cuda_);
    for (int rank = 0; rank < worker_group_.ranks(); ++rank) worker_group_.send(rank, command);
    std::map<std::string, size_t> places;
    bool usable = true;
    for (const WorkerInfo& worker : worker_group_.wait_for_workers()) {
      const rpc::Report::Done done = worker_group_.receive(worker.rank).body.done();
      if (worker.rank == 0) nccl_id_ = done.nccl_id();
      const auto [place, is_new] = places.try_emplace(worker.host, findings_.hosts.size());
      if (is_new) {
        reached_.push_back(place->second);
        findings_.hosts.push_back({worker.host, {}, {done.facts().begin(), done.facts().end()}});
        findings_.hosts.back().facts["Shardwright"] = version();
      }
      findings_.hosts[place->second].ranks.push_back(worker.rank);
      for (const auto& [name, value] : done.facts())
        usable = usable && !value.starts_with(kUnusable);
    }
    return usable;
  }

  void measure_pairs(const std::vector<size_t>& firsts) {
    if (firsts.empty()) return;
    const auto host = [&](size_t i) -> HostFindings& {
      return findings_.hosts[reached_[i % reached_.size()]];
    };
    Groups pairs;
    for (const size_t first : firsts) {
      std::ranges::merge(host(first).ranks, host(first + 1).ranks,
                         std::back_inserter(pairs.emplace_back()));
    }
    const std::vector<double> rates = measure(pairs);
    for (size_t i = 0; i < firsts.size(); ++i) {
      for (HostFindings* each : {&host(firsts[i]), &host(firsts[i] + 1)})
        each->with_others = std::max(each->with_others, rates[i]);
    }
  }

  // Returns each group's bus bandwidth, as nccl-tests defines it: what one link carries in a ring,
  // so that groups of different sizes can be compared.
  std::vector<double> measure(const Groups& groups) {
    const int64_t bytes = cuda_ ? kCudaBytes : kCpuBytes;
    std::vector<const std::vector<int>*> group_of(worker_group_.ranks());
    for (const std::vector<int>& group : groups) {
      for (const int rank : group) group_of[rank] = &group;
    }
    for (int rank = 0; rank < worker_group_.ranks(); ++rank) {
      rpc::Command command;
      rpc::Command::Measure& measure = *command.mutable_measure();
      for (const int member : group_of[rank] != nullptr ? *group_of[rank] : std::vector{rank})
        measure.add_group(member);
      measure.set_bytes(bytes);
      measure.set_cuda(cuda_);
      measure.set_nccl_id(nccl_id_);
      worker_group_.send(rank, command);
    }
    std::vector<double> seconds;
    for (int rank = 0; rank < worker_group_.ranks(); ++rank)
      seconds.push_back(worker_group_.receive(rank).body.done().seconds());
    std::vector<double> rates;
    for (const std::vector<int>& group : groups) {
      const auto members = static_cast<double>(group.size());
      double slowest = 0;
      for (const int rank : group) slowest = std::max(slowest, seconds[rank]);
      rates.push_back(
          members > 1 ? static_cast<double>(bytes) * 2 * (members - 1) / members / slowest : 0);
    }
    return rates;
  }

  WorkerGroup& worker_group_;
  bool cuda_;
  Findings& findings_;
  std::vector<size_t> reached_;  // The hosts that have workers.
  std::string nccl_id_;
};

// Finds the hosts that cannot run a worker, records them in `findings`, and leaves them out of the
// launch.
void drop_bad_hosts(Launcher& launcher, const fs::path& folder, Findings& findings) {
  const LaunchEnvironment environment = launcher.environment();
  const std::vector<std::string> problems =
      probe_hosts(environment, folder, [&] { launcher.poll(); });
  for (size_t i = 0; i < problems.size(); ++i) {
    if (problems[i].empty()) continue;
    findings.hosts.push_back({.name = environment.hosts[i].name, .problems = {problems[i]}});
    launcher.leave_out(environment.hosts[i].name);
  }
}

}  // namespace

int doctor_command(const JobFlags& flags, RunSettings settings, bool json) {
  if (!settings.hang_timeout) settings.hang_timeout = kHangSeconds;
  return with_temporary_workers(
      flags, std::move(settings), "examination", [&](const TemporaryWorkers& workers) {
        Findings findings;
        Launcher& launcher = workers.launcher;
        try {
          launcher.wait_for_tasks();
          drop_bad_hosts(launcher, workers.folder, findings);
          const int ranks = workers.is_listed ? launcher.environment().size() : workers.ranks;
          if (ranks > 0)
            Examination(workers.start(ranks), workers.device == DeviceKind::kCuda, findings).run();
        } catch (const Error& error) {
          findings.failure = error.what();
        }
        find_odd_hosts(findings.hosts);
        std::cout << (json ? dump(as_json(findings)) + "\n" : as_text(findings)) << std::flush;
        return findings.is_sound() ? kExitDone : kExitFailed;
      });
}

}  // namespace shardwright::internal
