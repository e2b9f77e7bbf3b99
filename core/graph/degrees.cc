#include "core/graph/degrees.h"

#include <fmt/format.h>

namespace shardwright::internal {

std::string describe(const Degrees& degrees) {
  std::string text = fmt::format("dp={},tp={},pp={},num_micro_batches={},recompute={}",
                                 degrees.dp.value_or(1), degrees.tp.value_or(1),
                                 degrees.pp.value_or(1), degrees.num_micro_batches.value_or(1),
                                 name_of(degrees.recompute.value_or(Recompute::kNone)));
  const auto add = [&](std::string_view key, std::optional<int> value, int usual) {
    if (value.value_or(usual) != usual) text += fmt::format(",{}={}", key, value.value_or(usual));
  };
  add("cp", degrees.cp, 1);
  add("ep", degrees.ep, 1);
  add("sp", degrees.sp, 0);
  add("virtual", degrees.virtual_stages, 1);
  add("zero", degrees.zero, 0);
  add("zero_group", degrees.zero_group, 0);
  const auto schedule = degrees.pipeline_schedule.value_or(PipelineSchedule::kOneFOneB);
  if (schedule == PipelineSchedule::kGPipe || schedule == PipelineSchedule::kZeroBubble)
    text += fmt::format(",schedule={}", name_of(schedule));
  return text;
}

}  // namespace shardwright::internal
