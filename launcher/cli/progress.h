// The progress line: step, loss, tokens a second and time left.
#pragma once

#include <chrono>
#include <string>

#include "launcher/run/run_status.h"

namespace shardwright::internal {

// A terminal's line is redrawn in place. Anything else gets a new line every few seconds.
class Progress {
 public:
  // mpirun gives each task a terminal, wherever its output goes, so a task is not `direct`.
  Progress(int64_t steps, const char* unit, bool direct);
  // Prints the newest step, and ends its line.
  ~Progress();

  void show(const Metrics& metrics);
  // Prints a validation loss on a line of its own.
  void show_validation(int64_t step, double loss) const;

 private:
  void print();

  int64_t steps_;
  const char* unit_;  // What the rate counts.
  bool terminal_;
  int64_t shown_ = 0;
  double mean_step_ms_ = 0;  // Of recent steps.
  std::string unprinted_;
  std::chrono::steady_clock::time_point next_print_;
};

}  // namespace shardwright::internal
