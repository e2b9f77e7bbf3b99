#include "parallel/cost/memory_use.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "parallel/spmd/partition.h"

namespace shardwright::internal {
namespace {

enum Kind : uint8_t { kWeights, kOptimizer, kGradients, kActivations, kTemporaries };

// Where a buffer is first and last named, with tasks in the order of their first runs.
struct BufferLife {
  int first_task = -1;
  int last_task = -1;
  size_t first = 0;
  size_t last = 0;
  bool written_backward = false;
  Kind kind = kTemporaries;
  bool is_port = false;
};

std::vector<BufferLife> lives_of(const Program& program) {
  std::vector<BufferLife> lives(program.buffers.size());
  for (int t = 0; t < std::ssize(program.tasks); ++t) {
    const Task& task = program.tasks[t];
    for (size_t i = 0; i < task.instructions.size(); ++i) {
      const int call = task.instructions[i].call;
      const auto use = [&](int buffer) -> BufferLife& {
        BufferLife& life = lives[buffer];
        if (life.first_task < 0) life = {.first_task = t, .first = i};
        life.last_task = t;
        life.last = i;
        return life;
      };
      for (const View& view : program.calls[call].inputs) use(view.buffer);
      for (const View& view : program.calls[call].outputs)
        use(view.buffer).written_backward |= task.phase == Phase::kBackward;
      if (program.workspaces[call] >= 0) use(program.workspaces[call]);
    }
  }
  return lives;
}

void classify(const Stage& stage, const Program& program, std::vector<BufferLife>& lives) {
  for (BufferLife& life : lives) {
    if (life.first_task == life.last_task) continue;
    const Phase first = program.tasks[life.first_task].phase;
    const Phase last = program.tasks[life.last_task].phase;
    if (last > Phase::kBackward && (life.written_backward || first > Phase::kBackward)) {
      life.kind = kGradients;
    } else {
      life.kind = first <= Phase::kPrologue ? kWeights : kActivations;
    }
  }
  for (size_t p = 0; p < stage.ports.size(); ++p) {
    BufferLife& life = lives[program.port_buffers[p]];
    const PortKind kind = stage.ports[p].kind;
    life.is_port = true;
    life.kind = kind == PortKind::kState                               ? kOptimizer
                : kind == PortKind::kGradient                          ? kGradients
                : kind == PortKind::kFeed || kind == PortKind::kOutput ? kActivations
                                                                       : kWeights;
    if (kind != PortKind::kGradient && kind != PortKind::kOutput) life.first_task = -1;
  }
}

// A buffer comes or goes.
struct Change {
  size_t at = 0;  // Twice the instruction, and one more for after it.
  int buffer = 0;
  int sign = 1;
};

int64_t sum_of(const BytesByKind& bytes) {
  return std::accumulate(bytes.begin(), bytes.end(), int64_t{0});
}

}  // namespace

MemoryUse fullest_memory_use(const PlanData& plan) {
  MemoryUse use;
  for (int s = 0; s < std::ssize(plan.stages); ++s) {
    for (const Program& program : plan.stages[s].programs) {
      if (program.arena_bytes > use.arena_bytes) use = {s, program.arena_bytes};
    }
  }
  const Program& program = plan.program_of(use.stage * plan.stage_ranks);
  std::vector<BufferLife> lives = lives_of(program);
  classify(plan.stages[use.stage], program, lives);
  BytesByKind now = {};
  std::vector<std::vector<Change>> changes(program.tasks.size());
  for (int b = 0; b < std::ssize(lives); ++b) {
    const BufferLife& life = lives[b];
    if (life.first_task < 0) {
      now[life.kind] += program.buffers[b].bytes * program.buffers[b].slots;
      continue;
    }
    changes[life.first_task].push_back({2 * life.first, b, 1});
    if (!life.is_port) changes[life.last_task].push_back({2 * life.last + 1, b, -1});
  }
  for (std::vector<Change>& list : changes) std::ranges::stable_sort(list, {}, &Change::at);
  std::vector<int> alive(lives.size());
  for (const Entry& entry : program.order) {
    BytesByKind& most = use.by_entry.emplace_back(now);
    const Phase phase = program.tasks[entry.task].phase;
    const bool repeats =
        ScheduleSlot{phase}.in_loop() && entry.micro_batch + 1 < plan.micro_batches;
    for (const auto& [at, b, sign] : changes[entry.task]) {
      const Allocation& buffer = program.buffers[b];
      // What all micro-batches share stays until the last is done with it.
      if (sign < 0 && repeats && !buffer.per_micro_batch) continue;
      const int count = std::clamp(alive[b] + sign, 0, buffer.slots);
      now[lives[b].kind] += (count - std::exchange(alive[b], count)) * buffer.bytes;
      if (sum_of(now) > sum_of(most)) most = now;
    }
    if (sum_of(most) > sum_of(use.peak)) use.peak = most;
  }
  return use;
}

}  // namespace shardwright::internal
