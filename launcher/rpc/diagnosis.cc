#include "launcher/rpc/diagnosis.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "launcher/worker/worker_log.h"

namespace shardwright::internal {
namespace {

std::string describe(const std::vector<WorkerInfo>& workers) {
  if (workers.size() == 1) return describe(workers[0]);
  std::vector<int> ranks;
  std::set<std::string> hosts;
  for (const WorkerInfo& worker : workers) {
    ranks.push_back(worker.rank);
    hosts.insert(worker.host);
  }
  return fmt::format("{} (on {})", describe_ranks(ranks), fmt::join(hosts, ", "));
}

}  // namespace

std::string describe(const WorkerInfo& worker) {
  return fmt::format("rank {} (pid {} on {})", worker.rank, worker.pid, worker.host);
}

std::string describe_ranks(const std::vector<int>& ascending) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ascending.size(); first = ++last) {
    while (last + 1 < ascending.size() && ascending[last + 1] == ascending[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(ascending[first])
                                 : fmt::format("{}-{}", ascending[first], ascending[last]));
  }
  return fmt::format("rank{} {}", ascending.size() == 1 ? "" : "s", fmt::join(runs, ", "));
}

std::string describe_death(const WorkerInfo& worker) {
  const std::string error = last_error_in(worker.log);
  return describe(worker) +
         (error.empty() ? " died with no error of its own: it was killed, or memory ran out"
                        : " died, and its log ends: " + error);
}

std::string describe_silence(const std::vector<WorkerInfo>& silent, Seconds timeout) {
  return fmt::format("{} {} frozen or unreachable, with no answer for {:g} seconds",
                     describe(silent), silent.size() == 1 ? "is" : "are", timeout.count());
}

std::string describe_dead_disk(const WorkerInfo& worker, bool saving, const std::string& path,
                               Seconds timeout) {
  return fmt::format("{} is stuck {} {}: the disk has not answered for {:g} seconds",
                     describe(worker), saving ? "saving to" : "loading", path, timeout.count());
}

bool is_patient_work(ActivityKind kind) {
  return kind == ActivityKind::kCompiling || kind == ActivityKind::kLoading ||
         kind == ActivityKind::kSaving || kind == ActivityKind::kComputing;
}

std::string describe_stall(const std::vector<WorkerView>& workers, Seconds timeout) {
  std::vector<WorkerInfo> stuck;
  for (const WorkerView& worker : workers) {
    if (worker.activity.kind == ActivityKind::kReadingData ||
        worker.activity.kind == ActivityKind::kWaitingForDevice)
      stuck.push_back(worker.info);
  }
  const std::string stall =
      fmt::format("no rank has made progress for {:g} seconds", timeout.count());
  return stuck.empty() ? stall + ". Each waits for another, so a link between them may be down"
                       : fmt::format("{} {} stuck, and {}", describe(stuck),
                                     stuck.size() == 1 ? "is" : "are", stall);
}

std::string whereabouts(const std::vector<WorkerView>& workers) {
  std::map<std::string, std::vector<int>> places;
  for (const WorkerView& worker : workers) {
    const ActivitySnapshot& snapshot = worker.activity;
    const char* when = snapshot.kind == ActivityKind::kIdle ? "after" : "in";
    places[describe(snapshot) +
           (snapshot.step > 0 ? fmt::format(", {} step {}", when, snapshot.step) : "")]
        .push_back(worker.info.rank);
  }
  std::map<int, std::string> lines;
  for (const auto& [place, ranks] : places)
    lines[ranks[0]] = fmt::format("\n  {}: {}", describe_ranks(ranks), place);
  std::string text;
  for (const auto& [rank, line] : lines) text += line;
  return text;
}

}  // namespace shardwright::internal
