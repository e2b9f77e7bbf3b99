#include "parallel/pipeline/order.h"

#include <algorithm>
#include <set>
#include <tuple>

namespace shardwright::internal {
namespace {

class Orderer {
 public:
  explicit Orderer(const TaskGraph& tasks)
      : tasks_(tasks), entries_(tasks.stages.size()), pending_(tasks.stages.size()) {}

  // Adds every stage's task of one schedule slot outside the loop, and then its links.
  void add_round(ScheduleSlot schedule_slot) {
    for (int s = 0; s < std::ssize(entries_); ++s) compute(s, schedule_slot, 0);
    for (int s = 0; s < std::ssize(entries_); ++s) start_links(s, schedule_slot, 0);
    wait_for_all();
  }

  void add_loop(const Pipeline& pipeline) {
    const std::vector<std::vector<ScheduledTask>> scheduled = timetable(pipeline);
    // At one instant, links start before tasks do. Those from even stages go first, or each would
    // queue behind its neighbour's.
    std::vector<std::tuple<int64_t, bool, int, int, const ScheduledTask*>> events;
    for (int s = 0; s < std::ssize(scheduled); ++s) {
      for (const ScheduledTask& task : scheduled[s]) {
        events.emplace_back(task.begin, true, 0, s, &task);
        events.emplace_back(task.end, false, s % 2, s, &task);
      }
    }
    std::sort(events.begin(), events.end());
    for (const auto& [time, begins, parity, stage, task] : events) {
      if (begins) {
        compute(stage, task->schedule_slot, task->micro_batch);
      } else {
        start_links(stage, task->schedule_slot, task->micro_batch);
      }
    }
    wait_for_all();
  }

  PipelineOrder finish() { return std::move(entries_); }

 private:
  template <typename Test>
  void wait_for(int stage, const Test& test) {
    std::erase_if(pending_[stage], [&](const OrderEntry& started) {
      if (!test(started)) return false;
      entries_[stage].push_back(
          {OrderEntry::Kind::kWait, started.schedule_slot, started.link, started.micro_batch});
      return true;
    });
  }

  void wait_for_all() {
    for (int s = 0; s < std::ssize(entries_); ++s)
      wait_for(s, [](const OrderEntry&) { return true; });
  }

  // A receiver waits just before the task that reads; a sender after its next task.
  void compute(int stage, ScheduleSlot schedule_slot, int micro_batch) {
    wait_for(stage, [&](const OrderEntry& started) {
      const Link& link = tasks_.links[started.link];
      return link.to == stage && link.arrives == schedule_slot &&
             started.micro_batch == micro_batch;
    });
    if (tasks_.stages[stage].contains(schedule_slot))
      entries_[stage].push_back({OrderEntry::Kind::kCompute, schedule_slot, -1, micro_batch});
    wait_for(stage,
             [&](const OrderEntry& started) { return tasks_.links[started.link].from == stage; });
  }

  void start_links(int stage, ScheduleSlot schedule_slot, int micro_batch) {
    for (int l = 0; l < std::ssize(tasks_.links); ++l) {
      const Link& link = tasks_.links[l];
      if (link.from != stage || link.schedule_slot != schedule_slot) continue;
      for (int end : {link.from, link.to}) {
        entries_[end].push_back({OrderEntry::Kind::kStart, schedule_slot, l, micro_batch});
        pending_[end].push_back(entries_[end].back());
      }
    }
  }

  const TaskGraph& tasks_;
  PipelineOrder entries_;
  PipelineOrder pending_;  // For each stage, the links that it has yet to wait for.
};

}  // namespace

PipelineOrder order_tasks(const TaskGraph& tasks, const Pipeline& pipeline) {
  std::set<ScheduleSlot> schedule_slots = {{Phase::kForward}};
  for (const auto& stage : tasks.stages) {
    for (const auto& [schedule_slot, nodes] : stage) schedule_slots.insert(schedule_slot);
  }
  for (const Link& link : tasks.links) schedule_slots.insert(link.schedule_slot);
  Orderer orderer(tasks);
  for (ScheduleSlot schedule_slot : schedule_slots) {
    if (schedule_slot == ScheduleSlot{Phase::kForward}) {
      orderer.add_loop(pipeline);
    } else if (!schedule_slot.in_loop()) {
      orderer.add_round(schedule_slot);
    }
  }
  return orderer.finish();
}

}  // namespace shardwright::internal
