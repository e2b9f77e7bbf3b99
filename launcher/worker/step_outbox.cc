#include "launcher/worker/step_outbox.h"

namespace shardwright::internal {
namespace {

// The sender pauses so that the reports of short steps share a message, which costs far more than a
// report in it.
constexpr std::chrono::milliseconds kPause(5);

}  // namespace

StepOutbox::StepOutbox(WorkerStream& client_stream)
    : client_stream_(client_stream),
      sender_([this](const std::stop_token& stop) { send_until(stop); }) {}

void StepOutbox::add(rpc::Report::Outcome outcome) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(std::move(outcome));
  if (waiting_.size() == 1) filled_.notify_one();
}

void StepOutbox::send_until(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (filled_.wait(lock, stop, [&] { return !waiting_.empty(); })) {
    rpc::Report report;
    for (size_t bytes = 0; !waiting_.empty() && bytes < kChunkBytes; waiting_.pop_front()) {
      bytes += waiting_.front().ByteSizeLong();
      *report.mutable_stepped()->add_outcomes() = std::move(waiting_.front());
    }
    lock.unlock();
    client_stream_.send(report);
    lock.lock();
    filled_.wait_for(lock, stop, kPause, [] { return false; });
  }
}

}  // namespace shardwright::internal
