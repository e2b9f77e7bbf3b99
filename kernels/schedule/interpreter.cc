#include "kernels/schedule/interpreter.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/element.h"
#include "core/base/error.h"
#include "core/base/random.h"
#include "core/expr/evaluate.h"

namespace shardwright::internal::codegen {
namespace {

using Kind = Statement::Kind;

constexpr int64_t kNobody = -1;
constexpr int64_t kSeveral = -2;

// An element of a private or shared array.
struct InterpreterCell {
  Scalar value;
  bool is_written = false;
  // The threads that have used it since the last barrier.
  int64_t writer = kNobody;
  int64_t reader = kNobody;
};

struct Thread {
  int64_t number = 0;
  size_t next = 0;  // Statement.
  std::vector<Scalar> values;
  std::vector<InterpreterCell> cells;
};

class Interpreter {
 public:
  Interpreter(const Nest& nest, const Operands& operands)
      : nest_(nest), operands_(operands), partner_(nest.statements.size()) {
    std::vector<size_t> open;
    for (size_t s = 0; s < partner_.size(); ++s) {
      const Kind kind = nest.statements[s].kind;
      if (kind == Kind::kLoop || kind == Kind::kIf) open.push_back(s);
      if (kind != Kind::kEnd) continue;
      partner_[s] = open.back();
      partner_[open.back()] = s;
      open.pop_back();
    }
    for (const Term& term : nest.terms) fresh_.values.push_back({term.real, term.integer});
    for (const Memory& memory : nest.memories) {
      std::vector<InterpreterCell>& cells = memory.space == Space::kShared ? shared_ : fresh_.cells;
      first_cell_.push_back(cells.size());
      if (is_array(memory)) cells.resize(cells.size() + memory.size);
    }
  }

  // Each thread runs alone until it must wait, so a missing barrier shows as a race.
  void run_block(int64_t block) {
    block_ = block;
    std::fill(shared_.begin(), shared_.end(), InterpreterCell{});
    threads_.assign(nest_.threads, fresh_);
    for (int64_t t = 0; t < nest_.threads; ++t) threads_[t].number = t;
    while (true) {
      for (int64_t first = 0; first < nest_.threads; first += kWarpSize) {
        run_warp(std::span(threads_).subspan(first, std::min(kWarpSize, nest_.threads - first)));
      }
      check(are_together(threads_), "some threads miss a barrier");
      if (threads_.front().next == partner_.size()) return;
      for (Thread& thread : threads_) ++thread.next;
      for (InterpreterCell& cell : shared_) cell.writer = cell.reader = kNobody;
    }
  }

 private:
  static bool is_array(const Memory& memory) {
    return memory.space == Space::kShared || memory.space == Space::kPrivate;
  }

  static bool are_together(std::span<const Thread> threads) {
    return std::all_of(threads.begin(), threads.end(),
                       [&](const Thread& thread) { return thread.next == threads.front().next; });
  }

  void check(bool holds, const char* fault, int memory = -1) const {
    if (holds) return;
    throw Error(fmt::format("In block {} of a {} nest, {}{}.", block_, nest_.pattern, fault,
                            memory < 0 ? "" : " " + memory_name(nest_, memory)));
  }

  bool is_at(const Thread& thread, Kind kind) const {
    return thread.next < partner_.size() && nest_.statements[thread.next].kind == kind;
  }

  // Until every thread is at a barrier or the end.
  void run_warp(std::span<Thread> warp) {
    while (true) {
      bool shuffles = false;
      for (Thread& thread : warp) {
        while (thread.next < partner_.size() && !is_at(thread, Kind::kBarrier) &&
               !is_at(thread, Kind::kShuffle)) {
          step(thread);
        }
        shuffles = shuffles || is_at(thread, Kind::kShuffle);
      }
      if (!shuffles) return;
      check(warp.size() == kWarpSize && are_together(warp), "some threads miss a shuffle");
      const Statement& s = nest_.statements[warp.front().next];
      for (size_t lane = 0; lane < warp.size(); ++lane) {
        warp[lane].values[s.term] = warp[lane ^ s.width].values[s.value];
        ++warp[lane].next;
      }
    }
  }

  void step(Thread& thread) {
    const size_t here = thread.next++;
    const Statement& s = nest_.statements[here];
    std::vector<Scalar>& values = thread.values;
    switch (s.kind) {
      case Kind::kLet:
        return define(thread, s.term, compute(thread, nest_.terms[s.term]));
      case Kind::kRead:
        return define(thread, s.term, read(thread, s.memory, values[s.offset].integer));
      case Kind::kWrite:
        return write(thread, s.memory, values[s.offset].integer, values[s.value]);
      case Kind::kFetch:
      case Kind::kFlush:
        return move_lanes(thread, s);
      case Kind::kDraw:
        return draw(thread, s);
      case Kind::kLoop:
        values[s.term] = {};
        [[fallthrough]];
      case Kind::kIf:
        if (values[s.value].integer <= 0) thread.next = partner_[here] + 1;
        return;
      default:
        break;
    }
    const Statement& opening = nest_.statements[partner_[here]];
    if (opening.kind == Kind::kLoop &&
        ++values[opening.term].integer < values[opening.value].integer) {
      thread.next = partner_[here] + 1;
    }
  }

  // The CUDA back end narrows integers by their ranges, so a wrong range is a wrong kernel.
  void define(Thread& thread, int term, Scalar value) const {
    const Interval range = nest_.ranges[term];
    check(is_float(nest_.terms[term].type) ||
              (value.integer >= range.low && value.integer <= range.high),
          "an integer leaves its range");
    thread.values[term] = value;
  }

  Scalar compute(const Thread& thread, const Term& term) const {
    if (term.code == Code::kArgument) return {0, operands_.arguments.at(term.integer)};
    if (term.code == Code::kIndex) {
      return {0, term.integer == kBlockVariable ? block_ : thread.number};
    }
    std::array<Scalar, 3> args;
    for (size_t k = 0; k < term.args.size(); ++k) args.at(k) = thread.values[term.args[k]];
    return evaluate_operation(term, nest_.terms[term.args.at(0)].type, args);
  }

  void move_lanes(Thread& thread, const Statement& s) {
    const int64_t first = thread.values[s.offset].integer;
    const Memory& memory = nest_.memories[s.memory];
    check(first % s.width == 0 && memory.alignment % (s.width * size_of(memory.dtype)) == 0,
          "a wide access is misaligned in", s.memory);
    for (int64_t lane = 0; lane < nest_.memories[s.lanes].size; ++lane) {
      if (s.kind == Kind::kFetch) {
        write(thread, s.lanes, lane, read(thread, s.memory, first + lane));
      } else {
        write(thread, s.memory, first + lane, read(thread, s.lanes, lane));
      }
    }
  }

  void draw(Thread& thread, const Statement& s) {
    const auto number = [&](int term) {
      return static_cast<uint64_t>(thread.values[term].integer);
    };
    check(number(s.offset) % s.width == 0, "a draw is misaligned for", s.lanes);
    for (int64_t lane = 0; lane < thread.values[s.value].integer; ++lane) {
      write(thread, s.lanes, lane,
            of_integer(random_word(number(s.key), number(s.step), number(s.offset) + lane)));
    }
  }

  const Memory& checked(int memory, int64_t offset) const {
    check(offset >= 0 && offset < nest_.memories[memory].size, "an access is outside", memory);
    return nest_.memories[memory];
  }

  std::byte* data(const Memory& memory) const {
    if (memory.space == Space::kWorkspace) return operands_.workspace + memory.place;
    return (memory.space == Space::kInput ? operands_.inputs : operands_.outputs).at(memory.place);
  }

  InterpreterCell& cell(Thread& thread, int memory, int64_t offset, bool writes) {
    const bool is_shared = nest_.memories[memory].space == Space::kShared;
    InterpreterCell& found = (is_shared ? shared_ : thread.cells)[first_cell_[memory] + offset];
    const auto is_alone = [&](int64_t user) { return user == kNobody || user == thread.number; };
    check(is_alone(found.writer) && (!writes || is_alone(found.reader)), "threads race on", memory);
    check(writes || found.is_written, "a read comes before any write to", memory);
    found.is_written = true;
    int64_t& user = writes ? found.writer : found.reader;
    user = is_alone(user) ? thread.number : kSeveral;
    return found;
  }

  Scalar read(Thread& thread, int number, int64_t offset) {
    const Memory& memory = checked(number, offset);
    if (is_array(memory)) return cell(thread, number, offset, false).value;
    if (is_float(memory.dtype))
      return {load_element<double>(memory.dtype, data(memory), offset), 0};
    return {0, load_element<int64_t>(memory.dtype, data(memory), offset)};
  }

  void write(Thread& thread, int number, int64_t offset, Scalar value) {
    const Memory& memory = checked(number, offset);
    if (is_array(memory)) {
      cell(thread, number, offset, true).value = value;
    } else if (is_float(memory.dtype)) {
      store_element(memory.dtype, data(memory), offset, value.real);
    } else {
      store_element(memory.dtype, data(memory), offset, value.integer);
    }
  }

  const Nest& nest_;
  const Operands& operands_;
  std::vector<size_t> partner_;  // For each loop or branch its end, and the reverse.
  std::vector<size_t> first_cell_;
  Thread fresh_;
  std::vector<Thread> threads_;
  std::vector<InterpreterCell> shared_;
  int64_t block_ = 0;
};

}  // namespace

void interpret(const Nest& nest, const Operands& operands) {
  Interpreter interpreter(nest, operands);
  for (int64_t block = 0; block < nest.blocks; ++block) interpreter.run_block(block);
}

}  // namespace shardwright::internal::codegen
