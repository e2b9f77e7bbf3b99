#include "parallel/memory/in_place.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <set>
#include <utility>

#include "kernels/fuse/call_memo.h"
#include "kernels/fuse/views.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kReadForever = std::numeric_limits<int64_t>::max();

// Whether every reduction ends before its row's stores begin: all fold the same last indices, but
// for sums down the columns, which nothing in the call goes on to use.
bool stores_follow_reductions(const Compute& body) {
  const uint64_t all = (uint64_t{1} << body.extents.size()) - 1;
  uint64_t row = 0;
  for (const Term& term : body.terms) {
    for (int arg : term.args) {
      if (body.terms[arg].code != Code::kReduce) continue;
      const auto folded = static_cast<uint64_t>(body.terms[arg].integer);
      if (!std::has_single_bit((all & ~folded) + 1) || (row != 0 && row != folded)) return false;
      row = folded;
    }
  }
  return true;
}

// Whether the call reads `buffer` only at the elements of `output` that it is about to write. A
// buffer that holds joined tensors may be several of its outputs.
bool may_overwrite(const Call& call, int output, int buffer) {
  const Compute& body = call.body;
  std::vector<std::pair<View, TermList>> written;
  for (size_t k = 0; k < call.outputs.size(); ++k) {
    if (call.outputs[k].buffer != output) continue;
    const TermList& at = body.stores[k].at;
    if (std::popcount(fuse::plain_indices(body, at)) != std::ssize(body.extents)) return false;
    written.emplace_back(call.outputs[k], at).first.buffer = buffer;
  }
  const auto is_harmless = [&](const Term& term) {
    return term.code != Code::kLoad || call.inputs[term.integer].buffer != buffer ||
           std::ranges::any_of(written, [&](const auto& store) {
             return call.inputs[term.integer] == store.first && term.args == store.second;
           });
  };
  return std::ranges::all_of(body.terms, is_harmless) && stores_follow_reductions(body);
}

// Time is counted in instructions, as if each task ran once.
class Sharer {
 public:
  Sharer(const PlanData& plan, Program& program)
      : plan_(plan),
        program_(program),
        uses_(program.buffers.size()),
        renamed_(program.buffers.size()) {
    std::iota(renamed_.begin(), renamed_.end(), 0);
  }

  // `kind` is that of the calls whose buffers it shares.
  void run(CallKind kind) {
    for_each_instruction(
        [&](const Instruction& instruction, int64_t at) { note(instruction, at); });
    for (int buffer : program_.port_buffers) uses_[buffer].last = kReadForever;
    for_each_instruction([&](const Instruction& instruction, int64_t at) {
      const Call& call = program_.calls[instruction.call];
      if (call.kind != kind) return;
      if (call.kind == CallKind::kGenerated) {
        overwrite_inputs(call, at);
      } else if (instruction.kind == Instruction::Kind::kStart && all_reduces(call)) {
        const View& input = call.inputs[0];
        if (uses_[input.buffer].all_reduces == 1 && input.offset == 0)
          hand_over(input.buffer, call.outputs[0].buffer, at);
      }
    });
    // A buffer is renamed to one that is written later, so the chain ends.
    for (Call& call : program_.calls) {
      fuse::for_each_view(call, [&](View& view) { view.buffer = final_name(view.buffer); });
    }
  }

 private:
  struct Uses {
    int64_t first = kReadForever;
    int64_t last = -1;  // Leaves out the waits of the all-reduces that read it.
    int all_reduces = 0;
  };

  template <typename Visit>
  void for_each_instruction(const Visit& visit) const {
    int64_t at = 0;
    for (const Task& task : program_.tasks) {
      for (const Instruction& instruction : task.instructions) visit(instruction, at++);
    }
  }

  // Whether it is an all-reduce that does not run in place yet.
  bool all_reduces(const Call& call) const {
    return call.kind == CallKind::kTransfer &&
           transfer_of(plan_, call).kind == TransferKind::kAllReduce &&
           call.inputs[0].buffer != call.outputs[0].buffer;
  }

  void note(const Instruction& instruction, int64_t at) {
    Call& call = program_.calls[instruction.call];
    if (all_reduces(call)) {
      if (instruction.kind == Instruction::Kind::kWait) return;
      ++uses_[call.inputs[0].buffer].all_reduces;
    }
    fuse::for_each_view(call, [&](const View& view) {
      Uses& uses = uses_[view.buffer];
      uses.first = std::min(uses.first, at);
      uses.last = at;
    });
  }

  void overwrite_inputs(const Call& call, int64_t at) {
    const auto names = [](const std::vector<View>& views, int buffer) {
      return std::count_if(views.begin(), views.end(),
                           [&](const View& view) { return view.buffer == buffer; });
    };
    std::set<int> seen;
    for (const View& view : call.outputs) {
      const int output = view.buffer;
      if (uses_[output].first != at || names(call.inputs, output) > 0 ||
          !seen.insert(output).second)
        continue;
      for (const View& input : call.inputs) {
        const Uses& uses = uses_[input.buffer];
        if (uses.last == at && uses.all_reduces == 0 && names(call.outputs, input.buffer) == 0 &&
            program_.buffers[input.buffer].bytes == program_.buffers[output].bytes &&
            may_overwrite(call, output, input.buffer) && hand_over(input.buffer, output, at)) {
          break;
        }
      }
    }
  }

  bool hand_over(int input, int output, int64_t at) {
    Allocation& from = program_.buffers[input];
    Allocation& to = program_.buffers[output];
    if (uses_[input].last != at || renamed_[input] != input ||
        from.per_micro_batch != to.per_micro_batch) {
      return false;
    }
    renamed_[input] = output;
    to.bytes = std::max(to.bytes, std::exchange(from.bytes, 0));
    return true;
  }

  int final_name(int buffer) {
    int last = buffer;
    while (renamed_[last] != last) last = renamed_[last];
    while (buffer != last) buffer = std::exchange(renamed_[buffer], last);
    return last;
  }

  const PlanData& plan_;
  Program& program_;
  std::vector<Uses> uses_;
  std::vector<int> renamed_;
};

}  // namespace

void reduce_in_place(const PlanData& plan, Program& program) {
  if (!plan.transfers.empty()) Sharer(plan, program).run(CallKind::kTransfer);
}

void share_buffers(const PlanData& plan, Program& program) {
  Sharer(plan, program).run(CallKind::kGenerated);
}

}  // namespace shardwright::internal
