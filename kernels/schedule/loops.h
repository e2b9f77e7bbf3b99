// A schedule's loops while they are lowered: which are open, and what each index is there.
#pragma once

#include <functional>
#include <vector>

#include "kernels/schedule/nest_writer.h"

namespace shardwright::internal::codegen {

// A place in the nest. Loops are named by their position in the schedule's order.
struct OpenLoops {
  Bits open = 0;
  std::vector<int> values;  // For each open loop, the term for its step.
};

class Loops {
 public:
  Loops(const LoopSchedule& schedule, NestWriter& writer);

  // The loops that decide these axes. The first axes are the indices.
  Bits of_indices(Bits indices) const;
  Bits of_kind(LoopKind kind) const;
  Bits bound() const { return of_kind(LoopKind::kBlock) | of_kind(LoopKind::kThread); }
  Bits factored() const;
  // How many steps these loops have together.
  int64_t steps(Bits loops) const;

  OpenLoops outside() const { return {0, std::vector<int>(schedule_.loops().size(), -1)}; }
  // Writes a loop with its tail guards, calling `inside` for each copy of its body.
  void run(int loop, const OpenLoops& outer, const std::function<void(const OpenLoops&)>& inside,
           bool only_stores = false);

  // The term for each axis, or -1 where a loop that decides it is not open.
  std::vector<int> axis_values(const OpenLoops& place);
  // The row-major offset of these open loops.
  int offset(Bits loops, const OpenLoops& place);
  // The step of a block or thread loop, which every thread knows anywhere.
  int bound_value(int loop);

 private:
  const LoopSchedule::Axis& axis(int loop) const { return schedule_.axis(schedule_.loops()[loop]); }
  std::vector<int> guarded_axes(int loop, Bits open) const;
  bool is_innermost_part(int loop, int whole) const;
  bool has_vector_tail(int loop) const;
  std::optional<int> packed_axis(int loop, const std::vector<int>& guarded) const;
  int shorten(int loop, const OpenLoops& outer, std::vector<int>& guarded);

  const LoopSchedule& schedule_;
  NestWriter& writer_;
  TermPool& pool_;
  std::vector<Bits> deciding_;
};

}  // namespace shardwright::internal::codegen
