#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <vector>

#include "parallel/verify/check.h"

namespace shardwright::internal {
namespace {

// Some bytes of a buffer. Joined tensors share one, and each may have a transfer of its own.
struct BufferPart {
  int buffer = 0;
  Range bytes = {0, INT64_MAX};
};

bool meets_any(Range bytes, const std::vector<Range>& others) {
  return std::ranges::any_of(
      others, [&](Range other) { return bytes.begin < other.end && other.begin < bytes.end; });
}

// One buffer's value in one micro-batch.
struct Content {
  enum class State : uint8_t { kUnwritten, kIntact, kLost };

  State state = State::kUnwritten;
  int64_t end = 0;                   // Of its bytes in the arena.
  std::vector<Range> sending = {};   // What transfers that have started read of it,
  std::vector<Range> arriving = {};  // and what they write.
};

class Player {
 public:
  Player(const Program& program, int micro_batches)
      : program_(program), micro_batches_(micro_batches), contents_(program.buffers.size()) {}

  void run(const Stage& stage) {
    size_t next = 0;
    for (; next < program_.order.size() &&
           program_.tasks[program_.order[next].task].phase == Phase::kInit;
         ++next) {
      play(program_.order[next]);
    }
    for_each_port(stage, [&](const Port& port, int buffer, int t) {
      if (port.kind == PortKind::kFeed) write({buffer}, t, port.name);
    });
    for (; next < program_.order.size(); ++next) play(program_.order[next]);
    for_each_port(stage,
                  [&](const Port& port, int buffer, int t) { read({buffer}, t, port.name); });
  }

 private:
  template <typename Visit>
  void for_each_port(const Stage& stage, const Visit& visit) {
    for (size_t p = 0; p < stage.ports.size(); ++p) {
      const int buffer = program_.port_buffers[p];
      for (int t = 0; t < (program_.buffers[buffer].per_micro_batch ? micro_batches_ : 1); ++t)
        visit(stage.ports[p], buffer, t);
    }
  }

  Content& content(int buffer, int t) {
    const bool per_micro_batch = program_.buffers[buffer].per_micro_batch;
    std::vector<Content>& contents = contents_[buffer];
    if (contents.empty()) contents.resize(per_micro_batch ? micro_batches_ : 1);
    return contents[per_micro_batch ? t : 0];
  }

  [[noreturn]] static void race(std::string_view name, int buffer, int t, std::string_view what) {
    refuse_plan(fmt::format("a buffer race: \"{}\" in micro-batch {} uses buffer {}, {}", name, t,
                            buffer, what));
  }

  void read(const BufferPart& part, int t, std::string_view name) {
    const int buffer = part.buffer;
    if (program_.buffers[buffer].bytes == 0) return;
    const Content& found = content(buffer, t);
    if (found.state == Content::State::kUnwritten)
      race(name, buffer, t, "which nothing has written");
    if (found.state == Content::State::kLost) race(name, buffer, t, "which has been overwritten");
    if (meets_any(part.bytes, found.arriving))
      race(name, buffer, t, "which is still being received");
  }

  void write(const BufferPart& part, int t, std::string_view name) {
    const int buffer = part.buffer;
    const Allocation& allocation = program_.buffers[buffer];
    if (allocation.bytes == 0) return;
    Content& own = content(buffer, t);
    if (own.state == Content::State::kLost) race(name, buffer, t, "which has been overwritten");
    if (meets_any(part.bytes, own.arriving) || meets_any(part.bytes, own.sending))
      race(name, buffer, t, "which a transfer is still using");
    if (own.state == Content::State::kIntact) return;

    const int64_t begin = offset_of(allocation, t);
    own = {Content::State::kIntact, begin + allocation.bytes};
    auto other = arena_.lower_bound(begin);
    if (other != arena_.begin() && std::prev(other)->second->end > begin) --other;
    for (; other != arena_.end() && other->first < own.end; other = arena_.erase(other)) {
      if (!other->second->arriving.empty() || !other->second->sending.empty())
        race(name, buffer, t, "whose memory a transfer is still using");
      other->second->state = Content::State::kLost;
    }
    arena_[begin] = &own;
  }

  // What the views that have elements span.
  static std::vector<BufferPart> parts_of(const std::vector<View>& views) {
    std::vector<BufferPart> parts;
    parts.reserve(views.size() + 1);
    for (const View& view : views) {
      if (element_count(view.shape) > 0)
        parts.push_back({view.buffer, {view.offset * size_of(view.dtype), reach(view)}});
    }
    return parts;
  }

  static void note_transfer(std::vector<Range>& running, Range bytes, bool starts) {
    if (starts) return running.push_back(bytes);
    if (const auto own = std::ranges::find(running, bytes); own != running.end())
      running.erase(own);
  }

  void play(const Entry& entry) {
    const int t = entry.micro_batch;
    for (const Instruction& instruction : program_.tasks[entry.task].instructions) {
      const Call& call = program_.calls[instruction.call];
      const std::vector<BufferPart> inputs = parts_of(call.inputs);
      std::vector<BufferPart> outputs = parts_of(call.outputs);
      if (program_.workspaces[instruction.call] >= 0)
        outputs.push_back({program_.workspaces[instruction.call]});
      const bool starts = instruction.kind == Instruction::Kind::kStart;
      if (instruction.kind != Instruction::Kind::kWait) {
        // Reading again afterwards finds operands that overlap each other.
        for (const BufferPart& part : inputs) read(part, t, call.name);
        for (const BufferPart& part : outputs) write(part, t, call.name);
        for (const BufferPart& part : inputs) read(part, t, call.name);
        for (const BufferPart& part : outputs) read(part, t, call.name);
        if (!starts) continue;
      }
      for (const auto& [buffer, bytes] : inputs)
        note_transfer(content(buffer, t).sending, bytes, starts);
      for (const auto& [buffer, bytes] : outputs)
        note_transfer(content(buffer, t).arriving, bytes, starts);
    }
  }

  const Program& program_;
  int micro_batches_;
  // By buffer, and then by micro-batch.
  std::vector<std::vector<Content>> contents_;
  std::map<int64_t, Content*> arena_;  // The intact contents, by offset.
};

}  // namespace

void check_memory(const Stage& stage, const Program& program, int micro_batches) {
  Player(program, micro_batches).run(stage);
}

}  // namespace shardwright::internal
