// The progress line: step, loss, tokens a second and time left.
#pragma once

#include <chrono>
#include <string>

#include "launcher/command/run_status.h"

namespace shardwright::internal {

// A terminal's line is redrawn in place. Anything else gets a new line every few seconds.
class Progress {
 public:
  Progress(int64_t steps, const char* unit);
  // Leaves the newest step on a finished line.
  ~Progress();

  void show(const Metrics& metrics);

 private:
  void print();

  int64_t steps_;
  const char* unit_;  // What the rate counts.
  bool terminal_;
  double mean_step_ms_ = 0;  // Of recent steps.
  std::string unprinted_;
  std::chrono::steady_clock::time_point next_print_;
};

}  // namespace shardwright::internal
