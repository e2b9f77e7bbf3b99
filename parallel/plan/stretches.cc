// A stretch ends at a transfer, at a call that a graph cannot hold, and at the end of its task. It
// also ends where the next launch would stop micro-batches from sharing it. Take a forward pass of
// 128 micro-batches, whose first launch reads that micro-batch's tokens, and whose other 400 use
// the same memory every time. As one stretch it would need 128 graphs of 401 launches. Split after
// the first launch, it needs one graph of 400.
#include "parallel/plan/stretches.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "kernels/library/skip.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
namespace {

// Fewer launches are as cheap one by one.
constexpr int kFewestLaunches = 3;
// Launches of different periods are joined only if that makes at most so many graphs of them.
constexpr int kMostCopies = 8;

// A period past the last micro-batch is no different from one that ends there.
int common_period(const PlanData& plan, int a, int b) {
  return std::min(std::lcm(a, b), plan.micro_batches);
}

int period_of(const PlanData& plan, const Program& program, int id) {
  const Call& call = program.calls[id];
  for (int number : call.arguments) {
    if (has_micro_batch_axis(plan.arguments[number].block.axes)) return plan.micro_batches;
  }
  int period = 1;
  const auto use = [&](int buffer) {
    period = common_period(plan, period, program.buffers[buffer].slots);
  };
  for (const View& view : call.inputs) use(view.buffer);
  for (const View& view : call.outputs) use(view.buffer);
  if (program.workspaces[id] >= 0) use(program.workspaces[id]);
  return period;
}

// A call that is a loop adds each of its launches to a graph.
int64_t recorded_launches(const Program& program, const Task& task, const LaunchStretch& stretch) {
  int64_t launches = 0;
  for (int i = stretch.first; i < stretch.first + stretch.count; ++i) {
    const Call& call = program.calls[task.instructions[i].call];
    const LibraryCallEntry* entry = entry_of(call);
    launches += entry != nullptr && entry->loop != nullptr ? entry->loop_launches(call) : 1;
  }
  return launches;
}

std::vector<LaunchStretch> stretches_of(const PlanData& plan, const Program& program,
                                        const Task& task) {
  std::vector<LaunchStretch> stretches;
  int64_t skippable = 0;  // The executor counts these launches one by one, so no graph holds them.
  for (int i = 0; i < std::ssize(task.instructions); ++i) {
    if (task.instructions[i].kind != Instruction::Kind::kLaunch) continue;
    const Call& call = program.calls[task.instructions[i].call];
    const bool may_be_skipped = skippable-- > 0;
    if (call.kind == kSkipCall) skippable = std::max(skippable, Skip::of(call).launches);
    if (may_be_skipped || !can_be_recorded(call)) continue;
    const int period = period_of(plan, program, task.instructions[i].call);
    if (!stretches.empty() && stretches.back().first + stretches.back().count == i) {
      LaunchStretch& last = stretches.back();
      const int common = common_period(plan, last.period, period);
      if (period == last.period || common <= kMostCopies) {
        last.period = common;
        ++last.count;
        continue;
      }
    }
    stretches.push_back({.first = i, .count = 1, .period = period});
  }
  std::erase_if(stretches, [](const LaunchStretch& each) { return each.count < kFewestLaunches; });
  return stretches;
}

}  // namespace

std::vector<std::vector<LaunchStretch>> launch_stretches(const PlanData& plan,
                                                         const Program& program) {
  std::vector<std::vector<LaunchStretch>> by_task(program.tasks.size());
  std::map<std::vector<int>, int> numbers;
  for (size_t t = 0; t < by_task.size(); ++t) {
    const Task& task = program.tasks[t];
    if (task.phase == Phase::kInit) continue;
    by_task[t] = stretches_of(plan, program, task);
    for (LaunchStretch& stretch : by_task[t]) {
      std::vector<int> calls(stretch.count);
      for (int i = 0; i < stretch.count; ++i) calls[i] = task.instructions[stretch.first + i].call;
      stretch.number = numbers.try_emplace(std::move(calls), numbers.size()).first->second;
    }
  }
  return by_task;
}

GraphCount count_graphs(const PlanData& plan, const Program& program) {
  const std::vector<std::vector<LaunchStretch>> by_task = launch_stretches(plan, program);
  std::vector<std::vector<int>> micro_batches(by_task.size());
  for (const Entry& entry : program.order) micro_batches[entry.task].push_back(entry.micro_batch);
  GraphCount count;
  std::map<int, std::vector<bool>> recorded;  // By a stretch's number, and then its turn.
  for (size_t task = 0; task < by_task.size(); ++task) {
    for (const LaunchStretch& stretch : by_task[task]) {
      std::vector<bool>& turns = recorded.try_emplace(stretch.number, stretch.period).first->second;
      for (int micro_batch : micro_batches[task]) {
        if (turns[micro_batch % stretch.period]) continue;
        turns[micro_batch % stretch.period] = true;
        ++count.graphs;
        count.launches += recorded_launches(program, program.tasks[task], stretch);
      }
    }
  }
  return count;
}

}  // namespace shardwright::internal
