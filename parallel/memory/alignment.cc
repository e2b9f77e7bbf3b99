#include "parallel/memory/alignment.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/base/promotion.h"
#include "kernels/call_cost.h"
#include "kernels/fuse/call_memo.h"
#include "kernels/library/matmul.h"
#include "kernels/library/skip.h"
#include "parallel/memory/relocate.h"

namespace shardwright::internal {
namespace {

// An aligned copy is made only if it is small beside the matmul. An H100 moves a 16-bit element in
// and out in the time of about 1,000 FLOPs, and a launch takes that of about 2^31. Misaligned
// kernels take a few times as long for each FLOP, so the copy pays from half of those figures.
constexpr int64_t kFlopsForCopiedElement = 512;
constexpr int64_t kFlopsForCopy = int64_t{1} << 30;

int64_t next_multiple(int64_t number, int64_t unit) { return (number + unit - 1) / unit * unit; }

int64_t aligned_pitch(int64_t width, DType dtype, const Target& target) {
  return next_multiple(width, std::max<int64_t>(target.matmul_alignment / size_of(dtype), 1));
}

// Chooses the buffers whose rows move apart.
class RowPadder {
 public:
  RowPadder(const Stage& stage, bool borrows_parameters, const Target& target, Program& program)
      : target_(target), program_(program) {
    for (size_t p = 0; p < stage.ports.size(); ++p) {
      const Port& port = stage.ports[p];
      const bool is_own_narrow_weight =
          port.kind == PortKind::kParameter && is_half(port.dtype) && !borrows_parameters;
      const bool may_pad = is_own_narrow_weight || port.kind == PortKind::kWeightCache ||
                           port.kind == PortKind::kGradient;
      if (!may_pad || program.placement_of(p) != Placement())
        dense_.insert(program.port_buffers[p]);
    }
  }

  void run() {
    for (Call& call : program_.calls) {
      if (is_misaligned_matmul(call, target_))
        fuse::for_each_view(call, [&](const View& view) { pad_operand(view); });
    }
    drop_misfits();
    dense_.insert(program_.port_buffers.begin(), program_.port_buffers.end());
    pad_twins();
    drop_misfits();
    for (const auto& [buffer, to] : padded_) {
      int64_t& bytes = program_.buffers[buffer].bytes;
      const int64_t row_bytes = to.placement.width * size_of(to.dtype);
      const int64_t rows = (bytes + row_bytes - 1) / row_bytes;
      bytes = next_multiple(rows * to.placement.pitch * size_of(to.dtype), kBufferAlignment);
    }
    relocate(padded_, target_, program_);
  }

 private:
  // It helps only an operand that starts at an aligned column. A buffer at most doubles.
  void pad_operand(const View& view) {
    if (view.shape.size() != 3 || dense_.contains(view.buffer)) return;
    const int64_t width = view.strides[leading_dim(view)];
    const int64_t pitch = aligned_pitch(width, view.dtype, target_);
    const int64_t column = view.offset % width;
    if (pitch > width && pitch <= 2 * width && aligned_pitch(column, view.dtype, target_) == column)
      padded_.try_emplace(view.buffer, Relocation{view.buffer, view.dtype, {0, width, pitch}});
  }

  // A generated call may write its result over an input only if both lie alike. So an operand that
  // lies as a padded one does is padded too.
  void pad_twins() {
    for (size_t count = 0; count != padded_.size();) {
      count = padded_.size();
      for (Call& call : program_.calls) {
        if (call.kind != CallKind::kGenerated) continue;
        fuse::for_each_view(call, [&](const View& view) {
          if (padded_.contains(view.buffer)) pad_twins_of(view, call);
        });
      }
    }
  }

  void pad_twins_of(const View& view, Call& call) {
    const Placement placement = padded_.at(view.buffer).placement;
    fuse::for_each_view(call, [&](const View& other) {
      const View twin{other.buffer, view.dtype, view.offset, view.shape, view.strides};
      if (other == twin && !dense_.contains(other.buffer))
        padded_.try_emplace(other.buffer, Relocation{other.buffer, other.dtype, placement});
    });
  }

  // A buffer stays dense if some call cannot take it with those of its operands that come before.
  void drop_misfits() {
    for (size_t count = 0; count != padded_.size();) {
      count = padded_.size();
      for (Call& call : program_.calls) {
        Relocations taken;
        fuse::for_each_view(call, [&](const View& view) {
          const auto found = padded_.find(view.buffer);
          if (found == padded_.end() || !taken.insert(*found).second) return;
          if (can_relocate(call, taken, target_)) return;
          taken.erase(view.buffer);
          padded_.erase(found);
          dense_.insert(view.buffer);
        });
      }
    }
  }

  const Target& target_;
  Program& program_;
  std::set<int> dense_;  // The buffers that may not be padded.
  Relocations padded_;
};

// Gives each large matmul that is still misaligned aligned copies to work on.
class OperandCopier {
 public:
  OperandCopier(const Target& target, Program& program) : target_(target), program_(program) {}

  void run(int micro_batches) {
    for (Task& task : program_.tasks) {
      const bool in_loop = task.phase == Phase::kForward || task.phase == Phase::kBackward;
      per_micro_batch_ = in_loop && micro_batches > 1;
      std::vector<Instruction> instructions;
      std::vector<OpenSkip> skips;
      for (const Instruction& instruction : task.instructions) {
        const size_t before = instructions.size();
        if (gains_from_copies(program_.calls[instruction.call])) {
          launch_on_copies(instruction.call, instructions);
        } else {
          instructions.push_back(instruction);
        }
        if (instruction.kind == Instruction::Kind::kLaunch)
          extend_skips(instruction.call, static_cast<int64_t>(instructions.size() - before), skips);
      }
      task.instructions = std::move(instructions);
    }
  }

 private:
  // A "skip" call, and how many of the original launches that it covers are still to come.
  struct OpenSkip {
    int call = 0;
    int64_t remaining = 0;
  };

  // Call `id` has become this many launches, and whatever would skip it must skip them all.
  void extend_skips(int id, int64_t launches, std::vector<OpenSkip>& skips) {
    std::erase_if(skips, [](const OpenSkip& open) { return open.remaining == 0; });
    for (OpenSkip& open : skips) {
      --open.remaining;
      Call& call = program_.calls[open.call];
      call.attrs["launches"] = Skip::of(call).launches + launches - 1;
    }
    if (program_.calls[id].kind == kSkipCall)
      skips.push_back({id, Skip::of(program_.calls[id]).launches});
  }

  bool is_aligned(const View& view) const {
    return internal::is_aligned(view, target_.matmul_alignment);
  }

  // Only tensor cores gain enough.
  bool gains_from_copies(const Call& call) const {
    if (!is_misaligned_matmul(call, target_)) return false;
    if (!is_half(call.inputs[0].dtype) && !has_flag(call, "tf32")) return false;
    int64_t copied = 0;
    for (const auto* views : {&call.inputs, &call.outputs}) {
      for (const View& view : *views)
        copied += is_aligned(view) ? 0 : element_count(without_repeats(view).shape);
    }
    return matrix_flops(call) >= std::max(kFlopsForCopy, kFlopsForCopiedElement * copied);
  }

  // One matrix, if every product of the batch takes the same.
  static View without_repeats(View view) {
    if (view.shape.size() == 3 && view.strides[0] == 0) view.shape[0] = 1;
    return view;
  }

  // An aligned view of a new buffer, whose contiguous dimension is that of `view`.
  View aligned_like(const View& view) {
    const auto buffer = static_cast<int>(program_.buffers.size());
    View result{buffer, view.dtype, 0, view.shape, Shape(view.shape.size(), 1)};
    if (view.shape.size() == 3) {
      const int outer = leading_dim(view);
      result.strides[outer] = aligned_pitch(view.shape[3 - outer], view.dtype, target_);
      result.strides[0] = view.strides[0] == 0 ? 0 : view.shape[outer] * result.strides[outer];
    }
    program_.buffers.push_back({.bytes = next_multiple(reach(result), kBufferAlignment),
                                .per_micro_batch = per_micro_batch_});
    return result;
  }

  void launch_on_copies(int id, std::vector<Instruction>& instructions) {
    Call matmul = program_.calls[id];
    const auto copy = [&](const View& from, const View& to) {
      instructions.push_back({Instruction::Kind::kLaunch, static_cast<int>(program_.calls.size())});
      program_.calls.push_back({.kind = CallKind::kCopy,
                                .name = matmul.name,
                                .inputs = {without_repeats(from)},
                                .outputs = {without_repeats(to)}});
      program_.workspaces.push_back(-1);
    };
    for (View& input : matmul.inputs) {
      if (is_aligned(input)) continue;
      const View original = std::exchange(input, aligned_like(input));
      copy(original, input);
    }
    const View result = matmul.outputs[0];
    const bool moves_result = !is_aligned(result);
    if (moves_result) matmul.outputs[0] = aligned_like(result);
    if (moves_result && has_flag(matmul, "accumulate")) copy(result, matmul.outputs[0]);
    instructions.push_back({Instruction::Kind::kLaunch, id});
    if (moves_result) copy(matmul.outputs[0], result);
    program_.calls[id] = std::move(matmul);
  }

  const Target& target_;
  Program& program_;
  bool per_micro_batch_ = false;  // For the temporaries of the task at hand.
};

}  // namespace

void align_matmuls(const Stage& stage, int micro_batches, bool borrows_parameters,
                   const Target& target, Program& program) {
  const auto is_misaligned = [&](const Call& call) { return is_misaligned_matmul(call, target); };
  if (std::ranges::none_of(program.calls, is_misaligned)) return;
  RowPadder(stage, borrows_parameters, target, program).run();
  OperandCopier(target, program).run(micro_batches);
}

}  // namespace shardwright::internal
