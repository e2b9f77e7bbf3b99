// Runs a list of steps from recordings, which on a GPU are CUDA graphs.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "runtime/exec/rank_program.h"

namespace shardwright::internal {

class Replay {
 public:
  // Both arguments must outlive this object.
  Replay(const StepList& list, Device& device) : original_(list), device_(device) {}

  // Returns the steps to run now. The first time, that is the steps themselves, so that libraries
  // load what they need. Later, each of the list's stretches is one launch, where the device can
  // record it.
  const std::vector<RankStep>& next();

 private:
  void record();
  Kernel* recording_of(const StepList::Stretch& stretch);

  const StepList& original_;
  Device& device_;
  int64_t runs_ = 0;
  std::vector<RankStep> shortened_;
  // Null for a stretch that could not be recorded.
  std::map<StepList::Stretch::Key, std::shared_ptr<Kernel>> recordings_;
};

}  // namespace shardwright::internal
