#include "kernels/te/function.h"

#include <algorithm>

#include "core/expr/te/bounds.h"
#include "kernels/te/runner.h"
#include "kernels/te/statements.h"

namespace shardwright {
namespace internal::te {

struct LoweredState {
  Tensors tensors;
  std::string text;
  std::map<DeviceKind, Call> calls;
};

struct FunctionAccess {
  static auto lowered(LoweredState state) {
    return shardwright::te::Lowered(std::make_shared<const LoweredState>(std::move(state)));
  }
  static auto function(const shardwright::te::Lowered& lowered, DeviceKind target) {
    return shardwright::te::Function(
        std::make_shared<Runner>(lowered.state_->calls.at(target), lowered.tensors(), target));
  }
};

std::shared_ptr<Runner> make_runner(const Tensors& tensors, const std::vector<Shape>& strides,
                                    DeviceKind target) {
  const shardwright::te::Schedule schedule(tensors);
  Placement placement = place(ScheduleAccess::state(schedule), tensors, strides);
  const std::vector<StageLaunch> launches = make_launches(placement, target);
  return std::make_shared<Runner>(make_call(placement, launches, target), tensors, target);
}

}  // namespace internal::te

namespace te {

const Tensors& Lowered::tensors() const { return state_->tensors; }
const std::string& Lowered::to_string() const { return state_->text; }

std::string Function::source() const { return runner_->source(); }
void Function::operator()(const std::vector<ArrayView>& arrays) const { runner_->run(arrays); }
void Function::interpret(const std::vector<ArrayView>& arrays) const { runner_->interpret(arrays); }

Lowered lower(const Schedule& schedule, const Tensors& tensors) {
  namespace te = internal::te;
  const te::ScheduleState& state = te::ScheduleAccess::state(schedule);
  te::check_bounds(state.outputs);
  te::Placement placement = te::place(state, tensors, {});
  const bool has_threads = std::ranges::any_of(placement.loops, [](const te::Loop& loop) {
    return loop.annotation.kind == te::LoopKind::kThread;
  });
  te::LoweredState lowered{tensors};
  for (const DeviceKind device : {DeviceKind::kCpu, DeviceKind::kCuda}) {
    const std::vector<te::StageLaunch> launches = te::make_launches(placement, device);
    if (has_threads == (device == DeviceKind::kCuda))
      lowered.text = te::describe(placement, launches);
    lowered.calls[device] = te::make_call(placement, launches, device);
  }
  return te::FunctionAccess::lowered(std::move(lowered));
}

Function build(const Lowered& lowered, DeviceKind target) {
  return internal::te::FunctionAccess::function(lowered, target);
}

}  // namespace te
}  // namespace shardwright
