// SIGINT, SIGTERM and SIGHUP, as requests to save and stop.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <string>
#include <thread>

#include "launcher/process.h"

namespace shardwright::internal {

// A process has one at a time. A SIGHUP that is ignored, as under nohup, stays so.
class StopSignals {
 public:
  // `abort` is called with the reason, on another thread, when the job must end with no checkpoint:
  // on a signal before `begin_training`, on a second one, or eight seconds after the first.
  explicit StopSignals(std::function<void(const std::string&)> abort);
  // The signals stay caught, and do nothing.
  ~StopSignals();

  void begin_training() { training_ = true; }

  // "SIGTERM", or empty if no signal has come.
  std::string received() const;

 private:
  void watch(const std::function<void(const std::string&)>& abort);

  std::array<FileHandle, 2> sockets_;  // The handler writes each signal's number to the second.
  std::atomic<bool> training_ = false;
  std::atomic<int> first_ = 0;
  std::jthread watcher_;
};

}  // namespace shardwright::internal
