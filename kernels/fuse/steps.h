// A call list while it is being fused, and the passes of fusion in their order. kernels/program.h
// has an overview and an example.
#pragma once

#include <string>
#include <vector>

#include "kernels/program.h"

namespace shardwright::internal::fuse {

// A generated call here is coalesced, and its kArgument terms are still numbered in the caller's
// table.
struct Step {
  Call call;
  Role role = Role::kForward;

  bool generated() const { return call.kind == CallKind::kGenerated; }
};

// Each buffer is written whole, by one step at most.
struct Steps {
  std::vector<Step> list;
  std::vector<TensorType> buffers;
  std::vector<bool> live_out;  // For each buffer: the caller reads it afterwards.
  std::vector<SlowNode> slow_nodes;
};

// For each buffer, the step that writes it, or -1.
std::vector<int> writers(const Steps& steps);

// For each buffer, how many inputs of steps name it.
std::vector<int> read_counts(const Steps& steps);

// For each step, how many before it are library calls or transfers. The difference between two
// steps measures how far apart they run.
std::vector<int> library_calls_before(const Steps& steps);

// Adds to the list of names of a fused call, while that is short.
void add_name(std::string& names, const std::string& more);

// The generated call that sets `to` to `from`, which has its shape but may have another type.
Call conversion(const View& from, const View& to);

// Whether a call is generated, and only moves runs of elements.
bool is_plain_copy(const Call& call);

// Drops the steps that nothing needs.
void drop_unused(Steps& steps);

// One step or a few for each node, and none for a view.
Steps expand(Ir graph, const std::vector<int>& outputs, const Target& target);

// Makes one step of the widening of a bfloat16 matmul, an addition to it, and the rounding after.
void join_narrow_sums(Steps& steps);

// Moves the addition of a bias or to an accumulator into the library call before it.
void fold_epilogues(Steps& steps);

// Has a library call write its outputs straight into the tensor that they are then stacked in, such
// as attention's three gradients into that of a fused QKV projection.
void stack_in_place(Steps& steps, const Target& target);

// Repeats cheap steps inside their readers, where that is less to store and read.
void repeat_cheap_steps(Steps& steps);

// Reads the original in place of a copy, such as is left of a cast there and back.
void skip_copies(Steps& steps);

// Makes the matmuls whose results are only summed add to each other's. Each but the first gets the
// earlier result as its last input, so that every buffer still has one writer.
void chain_matmul_sums(Steps& steps);

// Moves a step into its only reader, where they cannot share a loop nest.
void inline_unaligned_steps(Steps& steps);

// Makes one call of the steps that can share a loop nest.
void group_steps(Steps& steps);

// Makes one call of equal steps that do not depend on each other, in the place of the first.
void batch_steps(Steps& steps);

// Has the matmuls of each such chain accumulate in one buffer, which then has several writers.
void accumulate_matmul_sums(Steps& steps);

// Like `fold_epilogues`, for other additions that have found no kernel to share. After it, a buffer
// may have two writers.
void fold_lone_additions(Steps& steps);

}  // namespace shardwright::internal::fuse
