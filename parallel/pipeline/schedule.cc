#include "parallel/pipeline/schedule.h"

#include <algorithm>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

using Timetable = std::vector<std::vector<Turn>>;

// A forward task takes 1 and a backward task 2, or two tasks of 1.
int64_t length_of(const Turn& turn, const Pipeline& pipeline) {
  return turn.moment.phase == Phase::kForward || pipeline.defers() ? 1 : 2;
}

// Some forward tasks come before the first backward one; then they alternate. Block b ends its
// backward tasks b turns before block 0 does, so it puts off b weights' gradients to fill those.
std::vector<Turn> turns_of_block(const Pipeline& pipeline, int block) {
  const int count = pipeline.micro_batches;
  const int ahead = pipeline.schedule == PipelineSchedule::kGPipe
                        ? count
                        : std::min(pipeline.blocks - block, count);
  std::vector<Turn> turns;
  const auto add = [&](Moment moment, int t) {
    if (t >= 0 && t < count) turns.push_back({moment, t});
  };
  for (int t = 0; t < count + ahead + block; ++t) {
    add({Phase::kForward}, t);
    add({Phase::kBackward}, t - ahead + 1);
    if (pipeline.defers()) add({Phase::kBackward, 1}, t - ahead + 1 - block);
  }
  return turns;
}

// Starts each task once its block is free and its micro-batch has passed the neighbouring block.
Timetable one_round(const Pipeline& pipeline) {
  const int blocks = pipeline.blocks;
  Timetable turns;
  for (int b = 0; b < blocks; ++b) turns.push_back(turns_of_block(pipeline, b));
  std::vector<int64_t> ends(size_t{2} * blocks * pipeline.micro_batches, -1);
  const auto end_of = [&](int block, const Turn& turn) -> int64_t& {
    const int64_t pass = turn.moment.phase == Phase::kForward ? 0 : 1;
    return ends[(pass * blocks + block) * pipeline.micro_batches + turn.micro_batch];
  };
  std::vector<size_t> next(blocks);
  while (next[0] < turns[0].size()) {
    for (int b = 0; b < blocks; ++b) {
      for (; next[b] < turns[b].size(); ++next[b]) {
        Turn& turn = turns[b][next[b]];
        const bool passes_on = turn.moment.round == 0;
        const int before = turn.moment.phase == Phase::kForward ? b - 1 : b + 1;
        if (passes_on && before >= 0 && before < blocks) turn.begin = end_of(before, turn);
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
  const int64_t blocks = pipeline.blocks;
  const int64_t group = blocks * pipeline.rounds;
  const int64_t count = (pipeline.micro_batches + blocks - 1) / blocks * group;
  const int64_t filled = pipeline.schedule == PipelineSchedule::kGPipe ? count + blocks : group;
  Timetable turns(blocks);
  for (int64_t b = 0; b < blocks; ++b) {
    for (int64_t i = 0; i < count; ++i) {
      const auto t = static_cast<int>(i / group * blocks + i % blocks);
      const auto round = static_cast<int>(i % group / blocks);
      if (t >= pipeline.micro_batches) continue;
      const auto add = [&](Moment moment, int64_t begin) {
        Turn& turn = turns[b].emplace_back(Turn{moment, t, begin});
        turn.end = begin + length_of(turn, pipeline);
      };
      const int64_t back = filled - 1 + (blocks - 1 - b) + i;
      add({Phase::kForward, round}, 3 * (b + i));
      add({Phase::kBackward, round}, 3 * back + 1);
      if (pipeline.defers()) add({Phase::kBackward, pipeline.rounds + round}, 3 * (back + b) + 2);
    }
    std::ranges::sort(turns[b], {}, &Turn::begin);
  }
  return turns;
}

}  // namespace

Timetable timetable(const Pipeline& pipeline) {
  return pipeline.rounds == 1 ? one_round(pipeline) : several_rounds(pipeline);
}

void fold_stages(Ir& ir, const Pipeline& pipeline) {
  if (pipeline.rounds == 1) return;
  for (Node& node : ir.nodes) {
    Origin& origin = node.origin;
    const int round = origin.stage / pipeline.blocks;
    origin.stage %= pipeline.blocks;
    if (origin.role == Role::kForward) origin.round = round;
    if (origin.role == Role::kBackward) origin.round = pipeline.rounds - 1 - round;
  }
}

void defer_weight_gradients(Spread& spread, int rounds) {
  const auto defer = [&](SpreadNode& node, int round) {
    node.moment.round = round;
    for (int output : node.node.outputs)
      spread.values[output].ready = std::max(spread.values[output].ready, node.moment);
  };
  // For each value, the first round of the backward pass that reads it.
  std::vector<int> first_read(spread.values.size(), 2 * rounds);
  for (SpreadNode& node : spread.nodes) {
    if (node.moment.phase != Phase::kBackward) continue;
    const bool sums_batch = node.node.body && !is_generated(node.node) &&
                            has_time(spread.values[node.node.outputs[0]].layout.partial);
    int round = node.moment.round + (sums_batch ? rounds : 0);
    for (int input : node.node.inputs) {
      const Moment ready = spread.values[input].ready;
      if (ready.phase == Phase::kBackward) round = std::max(round, ready.round);
    }
    defer(node, round);
    for (int input : node.node.inputs) first_read[input] = std::min(first_read[input], round);
  }
  // What is gathered for those alone waits with them.
  for (SpreadNode& node : spread.nodes) {
    const auto paced = spread.paced.find(node.transfer);
    if (node.moment.phase != Phase::kBackward || paced == spread.paced.end() ||
        paced->second == Pace::kScatter) {
      continue;
    }
    if (const int round = first_read[node.node.outputs[0]]; round < 2 * rounds) defer(node, round);
  }
}

}  // namespace shardwright::internal
