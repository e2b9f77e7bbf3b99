// Sends a grant's reports from a thread of its own, so that no step waits for the coordinator.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "launcher/rpc/client_stream.h"

namespace shardwright::internal {

// The length of a grant bounds what can pile up in it.
class StepOutbox {
 public:
  explicit StepOutbox(WorkerStream& client_stream);
  // Returns once everything has been sent.
  ~StepOutbox() = default;

  // Never waits for the stream.
  void add(rpc::Report::Outcome outcome);

 private:
  void send_until(const std::stop_token& stop);

  WorkerStream& client_stream_;
  std::mutex mutex_;
  std::condition_variable_any filled_;
  std::deque<rpc::Report::Outcome> waiting_;
  std::jthread sender_;
};

}  // namespace shardwright::internal
