#include "parallel/order.h"

#include <algorithm>
#include <set>
#include <tuple>

namespace shardwright::internal {
namespace {

// A stage's forward or backward task for one micro-batch, on a clock where they take 1 and 2.
struct Run {
  Phase phase = Phase::kForward;
  int micro_batch = 0;
  int64_t begin = 0;
  int64_t end = -1;
};

// `ahead` forward tasks come before the first backward one; then they alternate.
std::vector<Run> runs_of_stage(int micro_batches, int ahead) {
  std::vector<Run> runs;
  for (int t = 0; t < micro_batches + ahead - 1; ++t) {
    if (t < micro_batches) runs.push_back({Phase::kForward, t});
    if (t >= ahead - 1) runs.push_back({Phase::kBackward, t - ahead + 1});
  }
  return runs;
}

// Starts each run once its stage is free and its micro-batch has passed the neighbouring stage.
std::vector<std::vector<Run>> timed_runs(int stages, int micro_batches, PipelineSchedule schedule) {
  std::vector<std::vector<Run>> runs;
  for (int s = 0; s < stages; ++s) {
    const int ahead =
        schedule == PipelineSchedule::kGPipe ? micro_batches : std::min(stages - s, micro_batches);
    runs.push_back(runs_of_stage(micro_batches, ahead));
  }
  std::map<std::tuple<int, Phase, int>, int64_t> ends;
  std::vector<size_t> next(stages);
  while (next[0] < runs[0].size()) {
    for (int s = 0; s < stages; ++s) {
      for (; next[s] < runs[s].size(); ++next[s]) {
        Run& run = runs[s][next[s]];
        const int before = run.phase == Phase::kForward ? s - 1 : s + 1;
        if (before >= 0 && before < stages) {
          const auto end = ends.find({before, run.phase, run.micro_batch});
          if (end == ends.end()) break;
          run.begin = end->second;
        }
        if (next[s] > 0) run.begin = std::max(run.begin, runs[s][next[s] - 1].end);
        run.end = run.begin + (run.phase == Phase::kForward ? 1 : 2);
        ends[{s, run.phase, run.micro_batch}] = run.end;
      }
    }
  }
  return runs;
}

class Orderer {
 public:
  explicit Orderer(const TaskGraph& tasks)
      : tasks_(tasks), slots_(tasks.stages.size()), open_(tasks.stages.size()) {}

  // Every stage's task of one moment outside the loop, and then its links.
  void add_round(Moment moment) {
    for (int s = 0; s < std::ssize(slots_); ++s) compute(s, moment, 0);
    for (int s = 0; s < std::ssize(slots_); ++s) start_links(s, moment, 0);
    wait_for_all();
  }

  void add_loop(int micro_batches, PipelineSchedule schedule) {
    const auto runs = timed_runs(static_cast<int>(slots_.size()), micro_batches, schedule);
    // At one instant, links start before tasks do.
    std::vector<std::tuple<int64_t, bool, int, const Run*>> events;
    for (int s = 0; s < std::ssize(runs); ++s) {
      for (const Run& run : runs[s]) {
        events.emplace_back(run.begin, true, s, &run);
        events.emplace_back(run.end, false, s, &run);
      }
    }
    std::sort(events.begin(), events.end());
    for (const auto& [time, begins, stage, run] : events) {
      if (begins) {
        compute(stage, {run->phase}, run->micro_batch);
      } else {
        start_links(stage, {run->phase}, run->micro_batch);
      }
    }
    wait_for_all();
  }

  std::vector<std::vector<Slot>> finish() { return std::move(slots_); }

 private:
  template <typename Test>
  void wait_for(int stage, const Test& test) {
    std::erase_if(open_[stage], [&](const Slot& started) {
      if (!test(started)) return false;
      slots_[stage].push_back(
          {Slot::Kind::kWait, started.moment, started.link, started.micro_batch});
      return true;
    });
  }

  void wait_for_all() {
    for (int s = 0; s < std::ssize(slots_); ++s) wait_for(s, [](const Slot&) { return true; });
  }

  // A receiver waits just before the task that reads; a sender after its next task.
  void compute(int stage, Moment moment, int micro_batch) {
    wait_for(stage, [&](const Slot& started) {
      return tasks_.links[started.link].to == stage && started.moment == moment &&
             started.micro_batch == micro_batch;
    });
    if (tasks_.stages[stage].contains(moment))
      slots_[stage].push_back({Slot::Kind::kCompute, moment, -1, micro_batch});
    wait_for(stage, [&](const Slot& started) { return tasks_.links[started.link].from == stage; });
  }

  void start_links(int stage, Moment moment, int micro_batch) {
    for (int l = 0; l < std::ssize(tasks_.links); ++l) {
      const Link& link = tasks_.links[l];
      if (link.from != stage || link.moment != moment) continue;
      for (int end : {link.from, link.to}) {
        slots_[end].push_back({Slot::Kind::kStart, moment, l, micro_batch});
        open_[end].push_back(slots_[end].back());
      }
    }
  }

  const TaskGraph& tasks_;
  std::vector<std::vector<Slot>> slots_;
  std::vector<std::vector<Slot>> open_;  // For each stage, the links that it has yet to wait for.
};

}  // namespace

std::vector<std::vector<Slot>> order_tasks(const TaskGraph& tasks, int micro_batches,
                                           PipelineSchedule schedule) {
  std::set<Moment> moments = {{Phase::kForward}};
  for (const auto& stage : tasks.stages) {
    for (const auto& [moment, nodes] : stage) moments.insert(moment);
  }
  for (const Link& link : tasks.links) moments.insert(link.moment);
  Orderer orderer(tasks);
  for (Moment moment : moments) {
    if (moment.phase == Phase::kForward) {
      orderer.add_loop(micro_batches, schedule);
    } else if (moment.phase != Phase::kBackward) {
      orderer.add_round(moment);
    }
  }
  return orderer.finish();
}

}  // namespace shardwright::internal
