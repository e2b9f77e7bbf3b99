#include "kernels/te/stages.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "core/base/error.h"

namespace shardwright::internal::te {

void StageState::reset(std::shared_ptr<const Operation> computed) {
  op = std::move(computed);
  axes = op->axes;
  axes.insert(axes.end(), op->reduce_axes.begin(), op->reduce_axes.end());
  steps.clear();
  annotations.clear();
  loops.resize(axes.size());
  std::iota(loops.begin(), loops.end(), 0);
}

codegen::LoopSchedule StageState::replay(const Shape& extents) const {
  codegen::LoopSchedule schedule(extents);
  for (const Step& step : steps) {
    if (step.other >= 0) {
      schedule.fuse({step.loop, step.other});
    } else if (!step.counts_parts) {
      schedule.split(step.loop, step.count);
    } else {
      schedule.split_into(step.loop, step.count);
    }
  }
  schedule.reorder(loops);
  return schedule;
}

int StageState::number_of(const Axis& loop, std::string_view primitive) const {
  const auto found = std::ranges::find_if(axes, [&](const Axis& axis) { return axis.is(loop); });
  if (found == axes.end())
    refuse(primitive, fmt::format("\"{}\" is not one of its axes", loop.name()));
  const auto number = static_cast<int>(found - axes.begin());
  if (std::ranges::count(loops, number) == 0)
    refuse(primitive, fmt::format("\"{}\" has already been split or fused", loop.name()));
  return number;
}

Annotation StageState::annotation(int loop) const {
  const auto found = annotations.find(loop);
  return found == annotations.end() ? Annotation() : found->second;
}

bool StageState::is_plain() const {
  return steps.empty() && annotations.empty() && std::ranges::is_sorted(loops);
}

void StageState::refuse(std::string_view primitive, std::string_view why) const {
  throw ValueError(fmt::format("{} on \"{}\": {}", primitive, op->name, why));
}

StageState* ScheduleState::find(const Operation& op) const {
  if (const auto found = stages.find(&op); found != stages.end()) return found->second.get();
  for (const auto& [key, stage] : stages) {
    if (stage->op.get() == &op) return stage.get();
  }
  return nullptr;
}

StageState& ScheduleState::stage_of(const Tensor& tensor) const {
  if (StageState* stage = find(op_of(tensor))) return *stage;
  throw ValueError(fmt::format("\"{}\" has no stage: {}", tensor.name(),
                               op_of(tensor).is_placeholder()
                                   ? "it is a placeholder"
                                   : "the schedule's outputs do not need it"));
}

StageState& ScheduleState::add(const std::shared_ptr<const Operation>& op) {
  StageState& stage = *(stages[op.get()] = std::make_unique<StageState>());
  stage.key = op;
  stage.reset(op);
  return stage;
}

std::vector<StageState*> ScheduleState::stages_behind(const Tensors& tensors) const {
  std::vector<StageState*> order;
  std::set<const StageState*> seen;
  const std::function<void(const Tensors&)> visit = [&](const Tensors& next) {
    for (const Tensor& tensor : next) {
      if (op_of(tensor).is_placeholder() || !seen.insert(&stage_of(tensor)).second) continue;
      visit(stage_of(tensor).op->inputs);
      order.push_back(&stage_of(tensor));
    }
  };
  visit(tensors);
  return order;
}

}  // namespace shardwright::internal::te
