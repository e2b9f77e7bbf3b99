#include "parallel/pipeline/schedule.h"

#include <algorithm>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

using Timetable = std::vector<std::vector<ScheduledTask>>;

// A forward task takes 1 and a backward task 2, or two tasks of 1.
int64_t length_of(const ScheduledTask& turn, const Pipeline& pipeline) {
  return turn.schedule_slot.phase == Phase::kForward || pipeline.defers() ? 1 : 2;
}

// Some forward tasks come before the first backward one; then they alternate. Block b ends its
// backward tasks b turns before block 0 does, so it puts off b weights' gradients to fill those.
std::vector<ScheduledTask> turns_of_block(const Pipeline& pipeline, int pipeline_rank) {
  const int count = pipeline.micro_batches;
  const int ahead = pipeline.schedule == PipelineSchedule::kGPipe
                        ? count
                        : std::min(pipeline.pipeline_ranks - pipeline_rank, count);
  std::vector<ScheduledTask> turns;
  const auto add = [&](ScheduleSlot schedule_slot, int t) {
    if (t >= 0 && t < count) turns.push_back({schedule_slot, t});
  };
  for (int t = 0; t < count + ahead + pipeline_rank; ++t) {
    add({Phase::kForward}, t);
    add({Phase::kBackward}, t - ahead + 1);
    if (pipeline.defers()) add({Phase::kBackward, 1}, t - ahead + 1 - pipeline_rank);
  }
  return turns;
}

// Starts each task once its block is free and its micro-batch has passed the neighbouring block.
Timetable one_round(const Pipeline& pipeline) {
  const int pipeline_ranks = pipeline.pipeline_ranks;
  Timetable turns;
  for (int b = 0; b < pipeline_ranks; ++b) turns.push_back(turns_of_block(pipeline, b));
  std::vector<int64_t> ends(size_t{2} * pipeline_ranks * pipeline.micro_batches, -1);
  const auto end_of = [&](int pipeline_rank, const ScheduledTask& turn) -> int64_t& {
    const int64_t pass = turn.schedule_slot.phase == Phase::kForward ? 0 : 1;
    return ends[(pass * pipeline_ranks + pipeline_rank) * pipeline.micro_batches +
                turn.micro_batch];
  };
  std::vector<size_t> next(pipeline_ranks);
  while (next[0] < turns[0].size()) {
    for (int b = 0; b < pipeline_ranks; ++b) {
      for (; next[b] < turns[b].size(); ++next[b]) {
        ScheduledTask& turn = turns[b][next[b]];
        const bool passes_on = turn.schedule_slot.round == 0;
        const int before = turn.schedule_slot.phase == Phase::kForward ? b - 1 : b + 1;
        if (passes_on && before >= 0 && before < pipeline_ranks) turn.begin = end_of(before, turn);
        if (turn.begin < 0) break;
        if (next[b] > 0) turn.begin = std::max(turn.begin, turns[b][next[b] - 1].end);
        turn.end = turn.begin + length_of(turn, pipeline);
        if (passes_on) end_of(b, turn) = turn.end;
      }
    }
  }
  return turns;
}

// The blocks are a ring, and move in step: in each beat all run a forward task and then a backward
// one, so that the two ends of a link reach it together. Micro-batches go round in groups of one
// for each block, and a last group that is short leaves its beats empty.
Timetable several_rounds(const Pipeline& pipeline) {
  const int64_t pipeline_ranks = pipeline.pipeline_ranks;
  const int64_t group = pipeline_ranks * pipeline.virtual_stages;
  const int64_t count = (pipeline.micro_batches + pipeline_ranks - 1) / pipeline_ranks * group;
  const int64_t filled =
      pipeline.schedule == PipelineSchedule::kGPipe ? count + pipeline_ranks : group;
  Timetable turns(pipeline_ranks);
  for (int64_t b = 0; b < pipeline_ranks; ++b) {
    for (int64_t i = 0; i < count; ++i) {
      const auto t = static_cast<int>(i / group * pipeline_ranks + i % pipeline_ranks);
      const auto round = static_cast<int>(i % group / pipeline_ranks);
      if (t >= pipeline.micro_batches) continue;
      const auto add = [&](ScheduleSlot schedule_slot, int64_t begin) {
        ScheduledTask& turn = turns[b].emplace_back(ScheduledTask{schedule_slot, t, begin});
        turn.end = begin + length_of(turn, pipeline);
      };
      const int64_t back = filled - 1 + (pipeline_ranks - 1 - b) + i;
      add({Phase::kForward, round}, 3 * (b + i));
      add({Phase::kBackward, round}, 3 * back + 1);
      if (pipeline.defers())
        add({Phase::kBackward, pipeline.virtual_stages + round}, 3 * (back + b) + 2);
    }
    std::ranges::sort(turns[b], {}, &ScheduledTask::begin);
  }
  return turns;
}

}  // namespace

Timetable timetable(const Pipeline& pipeline) {
  return pipeline.virtual_stages == 1 ? one_round(pipeline) : several_rounds(pipeline);
}

void fold_stages(Ir& ir, const Pipeline& pipeline) {
  if (pipeline.virtual_stages == 1) return;
  for (Node& node : ir.nodes) {
    Origin& origin = node.origin;
    const int round = origin.stage / pipeline.pipeline_ranks;
    origin.stage %= pipeline.pipeline_ranks;
    if (origin.role == Role::kForward) origin.virtual_stage = round;
    if (origin.role == Role::kBackward) origin.virtual_stage = pipeline.virtual_stages - 1 - round;
  }
}

void defer_weight_gradients(SpmdGraph& spmd, int virtual_stages) {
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
  // What is gathered for those alone waits with them.
  for (SpmdNode& node : spmd.nodes) {
    const auto paced = spmd.paced.find(node.transfer);
    if (node.schedule_slot.phase != Phase::kBackward || paced == spmd.paced.end() ||
        paced->second == Pace::kScatter) {
      continue;
    }
    if (const int round = first_read[node.node.outputs[0]]; round < 2 * virtual_stages)
      defer(node, round);
  }
}

}  // namespace shardwright::internal
