#include "parallel/pipeline/schedule.h"

#include <algorithm>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

using Timetable = std::vector<std::vector<ScheduledTask>>;

// A forward task takes 1 and a backward task 2, or two tasks of 1.
int64_t length_of(const ScheduledTask& task, const Pipeline& pipeline) {
  return task.schedule_slot.phase == Phase::kForward || pipeline.defers() ? 1 : 2;
}

// Some forward tasks come before the first backward one; then they alternate. Pipeline rank r ends
// its backward tasks r tasks before rank 0 does, so under the zero-bubble schedule it puts off r
// weights' gradients to fill that time.
std::vector<ScheduledTask> tasks_of_rank(const Pipeline& pipeline, int pipeline_rank) {
  const int count = pipeline.micro_batches;
  const int ahead = pipeline.schedule == PipelineSchedule::kGPipe
                        ? count
                        : std::min(pipeline.pipeline_ranks - pipeline_rank, count);
  std::vector<ScheduledTask> tasks;
  const auto add = [&](ScheduleSlot schedule_slot, int t) {
    if (t >= 0 && t < count) tasks.push_back({schedule_slot, t});
  };
  for (int t = 0; t < count + ahead + pipeline_rank; ++t) {
    add({Phase::kForward}, t);
    add({Phase::kBackward}, t - ahead + 1);
    if (pipeline.defers()) add({Phase::kBackward, 1}, t - ahead + 1 - pipeline_rank);
  }
  return tasks;
}

// Starts each task once its pipeline rank is free and its micro-batch has passed the neighbouring
// one.
Timetable plain_timetable(const Pipeline& pipeline) {
  const int pipeline_ranks = pipeline.pipeline_ranks;
  Timetable tasks;
  for (int b = 0; b < pipeline_ranks; ++b) tasks.push_back(tasks_of_rank(pipeline, b));
  std::vector<int64_t> ends(size_t{2} * pipeline_ranks * pipeline.micro_batches, -1);
  const auto end_of = [&](int pipeline_rank, const ScheduledTask& task) -> int64_t& {
    const int64_t pass = task.schedule_slot.phase == Phase::kForward ? 0 : 1;
    return ends[(pass * pipeline_ranks + pipeline_rank) * pipeline.micro_batches +
                task.micro_batch];
  };
  std::vector<size_t> next(pipeline_ranks);
  while (next[0] < tasks[0].size()) {
    for (int b = 0; b < pipeline_ranks; ++b) {
      for (; next[b] < tasks[b].size(); ++next[b]) {
        ScheduledTask& task = tasks[b][next[b]];
        const bool passes_on = task.schedule_slot.round == 0;
        const int before = task.schedule_slot.phase == Phase::kForward ? b - 1 : b + 1;
        if (passes_on && before >= 0 && before < pipeline_ranks) task.begin = end_of(before, task);
        if (task.begin < 0) break;
        if (next[b] > 0) task.begin = std::max(task.begin, tasks[b][next[b] - 1].end);
        task.end = task.begin + length_of(task, pipeline);
        if (passes_on) end_of(b, task) = task.end;
      }
    }
  }
  return tasks;
}

// The pipeline ranks are a ring, and move in step: in each beat all run a forward task and then a
// backward one, so that the two ends of a link reach it together. Micro-batches go round in groups
// of one for each pipeline rank, and a last group that is short leaves its beats empty.
Timetable interleaved_timetable(const Pipeline& pipeline) {
  const int64_t pipeline_ranks = pipeline.pipeline_ranks;
  const int64_t group = pipeline_ranks * pipeline.virtual_stages;
  const int64_t count = (pipeline.micro_batches + pipeline_ranks - 1) / pipeline_ranks * group;
  const int64_t filled =
      pipeline.schedule == PipelineSchedule::kGPipe ? count + pipeline_ranks : group;
  Timetable tasks(pipeline_ranks);
  for (int64_t b = 0; b < pipeline_ranks; ++b) {
    for (int64_t i = 0; i < count; ++i) {
      const auto t = static_cast<int>(i / group * pipeline_ranks + i % pipeline_ranks);
      const auto round = static_cast<int>(i % group / pipeline_ranks);
      if (t >= pipeline.micro_batches) continue;
      const auto add = [&](ScheduleSlot schedule_slot, int64_t begin) {
        ScheduledTask& task = tasks[b].emplace_back(ScheduledTask{schedule_slot, t, begin});
        task.end = begin + length_of(task, pipeline);
      };
      const int64_t back = filled - 1 + (pipeline_ranks - 1 - b) + i;
      add({Phase::kForward, round}, 3 * (b + i));
      add({Phase::kBackward, round}, 3 * back + 1);
      if (pipeline.defers())
        add({Phase::kBackward, pipeline.virtual_stages + round}, 3 * (back + b) + 2);
    }
    std::ranges::sort(tasks[b], {}, &ScheduledTask::begin);
  }
  return tasks;
}

}  // namespace

Timetable timetable(const Pipeline& pipeline) {
  return pipeline.virtual_stages == 1 ? plain_timetable(pipeline) : interleaved_timetable(pipeline);
}

Ir fold_stages(Ir ir, const Pipeline& pipeline) {
  if (pipeline.virtual_stages == 1) return ir;
  for (Node& node : ir.nodes) {
    Origin& origin = node.origin;
    const int round = origin.stage / pipeline.pipeline_ranks;
    origin.stage %= pipeline.pipeline_ranks;
    if (origin.role == Role::kForward) origin.virtual_stage = round;
    if (origin.role == Role::kBackward) origin.virtual_stage = pipeline.virtual_stages - 1 - round;
  }
  return ir;
}

SpmdGraph defer_weight_gradients(SpmdGraph spmd, int virtual_stages) {
  const auto defer = [&](SpmdNode& node, int round) {
    node.schedule_slot.round = round;
    for (int output : node.node.outputs)
      spmd.values[output].ready = std::max(spmd.values[output].ready, node.schedule_slot);
  };
  // For each value, the first round of the backward pass that reads it.
  std::vector<int> first_read(spmd.values.size(), 2 * virtual_stages);
  for (SpmdNode& node : spmd.nodes) {
    if (node.schedule_slot.phase != Phase::kBackward) continue;
    const bool sums_batch = node.node.body && !is_generated(node.node) &&
                            has_micro_batch_axis(spmd.values[node.node.outputs[0]].layout.partial);
    int round = node.schedule_slot.round + (sums_batch ? virtual_stages : 0);
    for (int input : node.node.inputs) {
      const ScheduleSlot ready = spmd.values[input].ready;
      if (ready.phase == Phase::kBackward) round = std::max(round, ready.round);
    }
    defer(node, round);
    for (int input : node.node.inputs) first_read[input] = std::min(first_read[input], round);
  }
  // A weight or an activation that is gathered only for the deferred matmuls waits with them.
  for (SpmdNode& node : spmd.nodes) {
    const auto paced = spmd.paced.find(node.transfer);
    if (node.schedule_slot.phase != Phase::kBackward || paced == spmd.paced.end() ||
        paced->second == Pace::kScatter) {
      continue;
    }
    if (const int round = first_read[node.node.outputs[0]]; round < 2 * virtual_stages)
      defer(node, round);
  }
  return spmd;
}

}  // namespace shardwright::internal
