// A list of steps that a device comes to run from recordings.
#pragma once

#include <memory>
#include <vector>

#include "runtime/rank_program.h"

namespace shardwright::internal {

class Replay {
 public:
  // Both outlive it.
  Replay(const std::vector<Step>& steps, Device& device) : original_(steps), device_(device) {}

  // What to run now. The first time, that is the steps themselves, so that libraries load what they
  // need. Later, each stretch of launches between transfers is one, where the device can record it.
  const std::vector<Step>& next();

 private:
  using Cursor = std::vector<Step>::const_iterator;

  void record();
  void record(Cursor first, Cursor last);

  const std::vector<Step>& original_;
  Device& device_;
  int64_t runs_ = 0;
  std::vector<Step> shortened_;
  std::vector<std::shared_ptr<Kernel>> recordings_;
};

}  // namespace shardwright::internal
