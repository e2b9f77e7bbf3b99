#include "parallel/memory/placement.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "parallel/memory/occupancy.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

// From `first` to `last`, both included.
struct Span {
  int64_t first = kNever;
  int64_t last = -1;

  void include(int64_t at) {
    first = std::min(first, at);
    last = std::max(last, at);
  }
  bool overlaps(const Span& other) const { return first <= other.last && other.first <= last; }
};

// Lifetimes are counted in instructions, as if each task ran once, in the order of the tasks' first
// runs. Whatever outlives a turn of the loop over micro-batches is given the whole loop.
class Placer {
 public:
  Placer(const PlanData& plan, const Stage& stage, Program& program)
      : plan_(plan), stage_(stage), program_(program) {}

  void run() {
    measure();
    if (plan_.micro_batches > 1) account_for_loop();
    account_for_ports();
    assign_offsets();
  }

 private:
  // Calls `visit` with each instruction, its task and its place in the count.
  template <typename Visit>
  void for_each_instruction(const Visit& visit) {
    int64_t at = 0;
    for (int task = 0; task < std::ssize(program_.tasks); ++task) {
      for (const Instruction& instruction : program_.tasks[task].instructions)
        visit(instruction, task, at++);
    }
  }

  void measure() {
    lives_.assign(program_.buffers.size(), {});
    tasks_.assign(program_.buffers.size(), {});
    for_each_instruction([&](const Instruction& instruction, int task, int64_t at) {
      const Phase phase = program_.tasks[task].phase;
      if (phase == Phase::kForward || phase == Phase::kBackward) loop_.include(at);
      const auto use = [&](int buffer) {
        lives_[buffer].include(at);
        if (tasks_[buffer].empty() || tasks_[buffer].back() != task) tasks_[buffer].push_back(task);
      };
      const Call& call = program_.calls[instruction.call];
      for (const View& view : call.inputs) use(view.buffer);
      for (const View& view : call.outputs) use(view.buffer);
      if (program_.workspaces[instruction.call] >= 0) use(program_.workspaces[instruction.call]);
    });
  }

  // How many micro-batches' values of a buffer used by `tasks` are alive at once, and whether
  // anything runs during one's life that the count of instructions does not show there.
  std::pair<int, bool> crowding(const std::vector<int>& tasks) const {
    std::vector<Span> spans(plan_.micro_batches);
    for (int64_t e = 0; e < std::ssize(program_.order); ++e) {
      const Entry& entry = program_.order[e];
      if (std::binary_search(tasks.begin(), tasks.end(), entry.task))
        spans[entry.micro_batch].include(e);
    }
    int slots = 1;
    bool interleaved = false;
    for (int t = 0; t < plan_.micro_batches; ++t) {
      for (int64_t e = spans[t].first; e <= spans[t].last; ++e) {
        const int other = program_.order[e].micro_batch;
        const int task = program_.order[e].task;
        interleaved |= other != t || task < tasks.front() || task > tasks.back();
        if (spans[t].overlaps(spans[other])) slots = std::max(slots, other - t + 1);
      }
    }
    return {slots, interleaved};
  }

  void account_for_loop() {
    std::map<std::vector<int>, std::pair<int, bool>> known;
    for (size_t b = 0; b < lives_.size(); ++b) {
      Allocation& buffer = program_.buffers[b];
      bool whole_loop = !buffer.per_micro_batch && lives_[b].overlaps(loop_);
      if (buffer.per_micro_batch && tasks_[b].size() > 1) {
        const auto [entry, is_new] = known.try_emplace(tasks_[b]);
        if (is_new) entry->second = crowding(tasks_[b]);
        std::tie(buffer.slots, whole_loop) = entry->second;
      }
      if (!whole_loop) continue;
      lives_[b].include(loop_.first);
      lives_[b].include(loop_.last);
    }
  }

  void account_for_ports() {
    for (size_t p = 0; p < stage_.ports.size(); ++p) {
      const int b = program_.port_buffers[p];
      const PortKind kind = stage_.ports[p].kind;
      lives_[b].include(kNever);
      if (kind != PortKind::kGradient && kind != PortKind::kOutput) lives_[b].include(-1);
      if (program_.buffers[b].per_micro_batch) program_.buffers[b].slots = plan_.micro_batches;
    }
  }

  // Largest first, each at the lowest offset that is free for its whole life. What lasts for ever
  // goes below the rest.
  void assign_offsets() {
    const auto size = [&](int b) { return program_.buffers[b].bytes * program_.buffers[b].slots; };
    int64_t floor = 0;
    std::vector<int> waiting;
    for (int b = 0; b < std::ssize(lives_); ++b) {
      if (lives_[b].last < 0) program_.buffers[b].bytes = 0;
      if (lives_[b].first < 0) {
        program_.buffers[b].offset = std::exchange(floor, floor + size(b));
      } else if (size(b) > 0) {
        waiting.push_back(b);
      }
    }
    std::stable_sort(waiting.begin(), waiting.end(),
                     [&](int a, int b) { return size(a) > size(b); });

    int64_t end = 0;
    for (const Task& task : program_.tasks) end += std::ssize(task.instructions);
    Occupancy arena(end + 1);
    program_.arena_bytes = floor;
    for (int b : waiting) {
      const Range life{std::min(lives_[b].first, end), std::min(lives_[b].last, end) + 1};
      program_.buffers[b].offset = floor + arena.take(life, size(b));
      program_.arena_bytes = std::max(program_.arena_bytes, program_.buffers[b].offset + size(b));
    }
  }

  const PlanData& plan_;
  const Stage& stage_;
  Program& program_;
  std::vector<Span> lives_;
  std::vector<std::vector<int>> tasks_;  // For each buffer, the tasks that use it, ascending.
  Span loop_;
};

}  // namespace

void place_buffers(const PlanData& plan, const Stage& stage, Program& program) {
  Placer(plan, stage, program).run();
}

}  // namespace shardwright::internal
