// What a schedule has been told. Extents are not known until bounds are inferred, so a stage keeps
// its splits and fusions, to be played again.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/expr/te/nodes.h"
#include "kernels/schedule/schedule.h"
#include "kernels/te/schedule.h"

namespace shardwright::internal::te {

using codegen::LoopKind;

struct Annotation {
  LoopKind kind = LoopKind::kSerial;
  std::string thread_axis;  // Empty for `parallel`.
};

struct StageState {
  // Splits `loop` by `count`, or with `other`, fuses the two.
  struct Step {
    int loop = 0;
    int other = -1;
    int64_t count = 1;
    bool counts_parts = false;
  };

  // Begins again, with a loop for each index of `computed`.
  void reset(std::shared_ptr<const Operation> computed);
  codegen::LoopSchedule replay(const Shape& extents) const;
  // The number of an axis that is now one of its loops.
  int number_of(const Axis& loop, std::string_view primitive) const;
  Annotation annotation(int loop) const;
  bool reduces(int axis) const { return variable_of(axes[axis]).reduces; }
  // Whether its loops are as they began.
  bool is_plain() const;
  [[noreturn]] void refuse(std::string_view primitive, std::string_view why) const;

  std::shared_ptr<const Operation> key;  // What its readers know it as.
  std::shared_ptr<const Operation> op;
  Axes axes;  // Numbered as a codegen::LoopSchedule numbers them.
  std::vector<Step> steps;
  std::vector<int> loops;
  std::map<int, Annotation> annotations;
  bool is_inlined = false;
  bool is_shared = false;
  const StageState* host = nullptr;
  std::optional<Axis> host_loop;
};

struct ScheduleState {
  // Null for a placeholder.
  StageState* find(const Operation& op) const;
  StageState& stage_of(const Tensor& tensor) const;
  StageState& add(const std::shared_ptr<const Operation>& op);
  // The stages that these need, each after those that it reads.
  std::vector<StageState*> stages_behind(const Tensors& tensors) const;

  Tensors outputs;
  std::map<const Operation*, std::unique_ptr<StageState>> stages;
};

struct ScheduleAccess {
  static const ScheduleState& state(const shardwright::te::Schedule& schedule) {
    return *schedule.state_;
  }
};

}  // namespace shardwright::internal::te
