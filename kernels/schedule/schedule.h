// How a body's indices become loops, as a value. The primitives are those of Halide and TVM.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "core/expr/term_pool.h"
#include "kernels/schedule/flat_body.h"

namespace shardwright::internal::codegen {

enum class LoopKind : uint8_t {
  kSerial,
  kUnrolled,
  kVector,  // SIMD lanes on the CPU; one thread's adjacent elements on a GPU.
  kBlock,   // A CPU task or a CUDA block. Such loops come first.
  kThread,  // A CUDA thread.
};

constexpr int64_t kWarpSize = 32;

// What a GPU's thread takes of a pointwise body, beside the usual 16 bytes of its narrowest
// operand.
enum class PackSize : uint8_t { kUsual, kHalf, kDouble };

// Axis i is at first the loop over index i. Splitting and fusing replace loops with new axes. Each
// store and each reduction runs the loops of its own indices, in the schedule's order, and shares
// them with its neighbours. A misused primitive throws a ValueError.
class LoopSchedule {
 public:
  struct Axis {
    int64_t extent = 1;
    LoopKind kind = LoopKind::kSerial;
    bool factored = false;
    bool stores_backwards = false;
  };

  // whole = outer * extent of inner + inner.
  struct Relation {
    bool is_split = true;
    int whole = 0;
    int outer = 0;
    int inner = 0;
  };

  explicit LoopSchedule(const Shape& extents);

  // The inner loop has `factor` steps. If that does not divide the extent, the tail is guarded.
  Relation split(int loop, int64_t factor);
  // Splits a loop so that the outer one has `parts` steps.
  Relation split_into(int loop, int64_t parts);
  // Makes one loop of these, outermost first. An empty list gives a loop with one step.
  int fuse(const std::vector<int>& loops);
  // Puts these loops first, in this order.
  void reorder(const std::vector<int>& loops);

  void bind(int loop, LoopKind kind);
  void parallel(int loop) { bind(loop, LoopKind::kBlock); }
  void vectorize(int loop) { bind(loop, LoopKind::kVector); }
  void unroll(int loop) { bind(loop, LoopKind::kUnrolled); }

  // Reductions over this loop keep one partial result for each of its steps, and then fold those in
  // a fixed order: in registers, or across threads, or for a block loop in a later phase.
  void rfactor(int loop);
  // Caches a term in a private array over its loops from `loop` inward. A reduction is then
  // accumulated there; any other term is saved by the first reduction that computes it.
  void cache(int term, int loop);
  // Accumulates `sum`, which is sum(exp(x - maximum)), in the same pass as `maximum`, which is
  // max(x), by rescaling it after each pack of elements. This is the online softmax.
  void run_with_maximum(int sum, int maximum) { running_[sum] = maximum; }
  // Runs a serial loop from its end where it only stores, so that what the pass before read last,
  // and is likeliest to be cached, is read first.
  void store_backwards(int loop) { axes_[loop].stores_backwards = true; }

  const Axis& axis(int number) const { return axes_[number]; }
  int64_t extent(int number) const { return axes_[number].extent; }
  int axis_count() const { return static_cast<int>(axes_.size()); }
  const std::vector<int>& loops() const { return loops_; }
  const std::vector<Relation>& relations() const { return relations_; }
  const std::map<int, int>& caches() const { return caches_; }
  const std::map<int, int>& running_sums() const { return running_; }

  // The place of a loop in `loops`.
  int position(int loop) const;
  // For each axis, the positions of the loops that decide its value.
  std::vector<Bits> deciding_loops() const;
  // The term for each axis, from that for each loop. -1 stands for one that is not known.
  std::vector<int> axis_values(TermPool& pool, const std::vector<int>& steps) const;
  // The factored block loop, of which there is at most one.
  std::optional<int> partial_loop() const;

 private:
  int add_axis(int64_t extent);
  void remove_loop(int loop);

  std::vector<Axis> axes_;
  std::vector<int> loops_;
  std::vector<Relation> relations_;
  std::map<int, int> caches_;
  std::map<int, int> running_;
};

}  // namespace shardwright::internal::codegen
