// How tensor expressions become loops. A schedule never changes a result, but for the order in
// which a reduction rounds. Whatever cannot be done is a ValueError that says why. See docs/te.md.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/expr/te/tensor.h"

namespace shardwright::internal::te {
struct StageState;
struct ScheduleState;
struct ScheduleAccess;
}  // namespace shardwright::internal::te

namespace shardwright::te {

// The loops of one computed tensor. A handle, which keeps its schedule alive.
class Stage {
 public:
  // What it computes now, which `cache_write` and `rfactor` change.
  Tensor tensor() const;
  // From the outermost.
  Axes loops() const;

  // (outer, inner), where the inner has `factor` steps. A tail is guarded.
  std::pair<Axis, Axis> split(const Axis& loop, int64_t factor) const;
  // The same, where the outer has `parts` steps.
  std::pair<Axis, Axis> split_into(const Axis& loop, int64_t parts) const;
  // One loop for neighbours, given from the outermost.
  Axis fuse(const Axes& loops) const;
  // Puts these in this order, in the places that they hold between them.
  void reorder(const Axes& loops) const;
  // (x outer, y outer, x inner, y inner).
  std::array<Axis, 4> tile(const Axis& x, const Axis& y, int64_t x_factor, int64_t y_factor) const;

  // Computes, in each step of a reader's loop, only the part that the step reads.
  void compute_at(const Stage& host, const Axis& loop) const;
  // Computes each element where it is read, with no buffer.
  void compute_inline() const;
  void compute_root() const;
  // "local" to a thread, or "shared" by a block. It holds where the stage is computed at another.
  void set_scope(const std::string& scope) const;

  // To "blockIdx.x" ... "threadIdx.z". On a CPU, blocks are tasks and threads are a plain loop.
  void bind(const Axis& loop, const std::string& thread_axis) const;
  void unroll(const Axis& loop) const;
  void vectorize(const Axis& loop) const;
  // Over a CPU's threads, or a GPU's blocks.
  void parallel(const Axis& loop) const;

 private:
  friend class Schedule;
  Stage(std::shared_ptr<internal::te::ScheduleState> schedule, internal::te::StageState* state)
      : schedule_(std::move(schedule)), state_(state) {}

  std::shared_ptr<internal::te::ScheduleState> schedule_;
  internal::te::StageState* state_;
};

class Schedule {
 public:
  // Has a stage for each computed tensor that `outputs` need.
  explicit Schedule(const Tensors& outputs);

  Stage operator[](const Tensor& tensor) const;

  // A copy of `tensor`, which `readers` then read in its place.
  Tensor cache_read(const Tensor& tensor, const std::string& scope, const Tensors& readers) const;
  // A new stage that does the work of `tensor`'s, which then only copies it.
  Tensor cache_write(const Tensor& tensor, const std::string& scope) const;
  // A new stage with a partial result for each step of a reduced loop, along its first axis.
  // `tensor`'s stage then folds those.
  Tensor rfactor(const Tensor& tensor, const Axis& loop) const;

 private:
  friend struct internal::te::ScheduleAccess;

  std::shared_ptr<internal::te::ScheduleState> state_;
};

inline Schedule create_schedule(const Tensors& outputs) { return Schedule(outputs); }

}  // namespace shardwright::te
