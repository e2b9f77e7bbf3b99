#include "runtime/exec/replay.h"

#include <algorithm>
#include <span>

namespace shardwright::internal {

const std::vector<RankStep>& Replay::next() {
  if (++runs_ == 2) record();
  return shortened_.empty() ? original_.steps : shortened_;
}

void Replay::record() {
  const std::vector<RankStep>& steps = original_.steps;
  auto copied = steps.begin();
  for (const StepList::Stretch& stretch : original_.stretches) {
    Kernel* recording = recording_of(stretch);
    if (recording == nullptr) continue;
    const auto first = steps.begin() + stretch.first;
    shortened_.insert(shortened_.end(), copied, first);
    copied = first + stretch.count;
    int64_t flops = 0;
    for (auto step = first; step != copied; ++step)
      flops += std::get<KernelLaunch>(*step).matrix_flops;
    shortened_.emplace_back(KernelLaunch{.kernel = recording, .matrix_flops = flops});
  }
  if (!shortened_.empty()) shortened_.insert(shortened_.end(), copied, steps.end());
}

Kernel* Replay::recording_of(const StepList::Stretch& stretch) {
  const auto [entry, is_new] = recordings_.try_emplace(stretch.key);
  const auto steps = std::span(original_.steps).subspan(stretch.first, stretch.count);
  if (is_new) {
    entry->second = device_.record([&] {
      for (const RankStep& step : steps) {
        const auto& launch = std::get<KernelLaunch>(step);
        launch.kernel->launch(launch.operands);
      }
    });
  }
  return entry->second.get();
}

}  // namespace shardwright::internal
