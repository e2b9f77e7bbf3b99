// Relocation: moves the elements of a dense buffer to rows of a larger one, by changing the offsets
// and strides of every call that uses it. No element is copied when the program runs.
//
// Say that a buffer of [4, 6] moves to columns 8 to 13 of one whose rows are 16 apart, which is the
// Placement {8, 6, 16}. A matmul's view, [4, 6] by [6, 1], becomes [4, 6] by [16, 1] from offset 8.
// A pointwise kernel that walked it as [24] first has its one loop split in two.
#pragma once

#include <optional>
#include <unordered_map>

#include "core/device/target.h"
#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

struct Relocation {
  int buffer = 0;  // Where the elements go. It may be the buffer that they were in.
  DType dtype = DType::kFloat32;
  Placement placement;
};

// By the buffer that moves.
using Relocations = std::unordered_map<int, Relocation>;

// The view in its new place, if each of its dimensions either stays within a row or steps by rows.
std::optional<View> relocated(View view, const Relocations& relocations);

// False if strides cannot describe one of the call's new views, or if its kernel does not take
// them, as a transfer takes only dense operands.
bool can_relocate(const Call& call, const Relocations& relocations, const Target& target);

// For a call that `can_relocate` accepts. Its workspace is left as it was.
Call relocated(const Call& call, const Relocations& relocations);

// Relocates all the calls and ports of a program, whose buffers have not been placed yet. The
// caller has made the buffers that they move to large enough.
void relocate(const Relocations& relocations, const Target& target, Program& program);

}  // namespace shardwright::internal
