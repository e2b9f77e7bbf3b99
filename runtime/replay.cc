#include "runtime/replay.h"

#include <algorithm>

namespace shardwright::internal {

const std::vector<Step>& Replay::next() {
  if (++runs_ == 2) record();
  return recordings_.empty() ? original_ : shortened_;
}

void Replay::record() {
  const auto is_launch = [](const Step& step) {
    const Launch* launch = std::get_if<Launch>(&step);
    return launch != nullptr && launch->kernel->only_queues();
  };
  for (auto first = original_.begin(); first != original_.end();) {
    const auto last = std::find_if_not(first, original_.end(), is_launch);
    record(first, last);
    first = std::find_if(last, original_.end(), is_launch);
    shortened_.insert(shortened_.end(), last, first);
  }
  if (recordings_.empty()) shortened_ = {};
}

void Replay::record(Cursor first, Cursor last) {
  constexpr int kWorthRecording = 3;
  const auto launches = [&] {
    for (auto step = first; step != last; ++step) {
      const Launch& launch = std::get<Launch>(*step);
      launch.kernel->launch(launch.operands);
    }
  };
  std::shared_ptr<Kernel> recording =
      last - first < kWorthRecording ? nullptr : device_.record(launches);
  if (!recording) {
    shortened_.insert(shortened_.end(), first, last);
    return;
  }
  int64_t flops = 0;
  for (auto step = first; step != last; ++step) flops += std::get<Launch>(*step).matrix_flops;
  shortened_.emplace_back(Launch{.kernel = recording.get(), .matrix_flops = flops});
  recordings_.push_back(std::move(recording));
}

}  // namespace shardwright::internal
