#include "launcher/run/requests.h"

#include <fmt/format.h>

#include <csignal>

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;

// This limit leaves time to stop the workers within the ten seconds that `docker stop` and its like
// allow.
constexpr std::chrono::seconds kTimeToSave(8);
// `timeout` and `make` pass on a signal that their child has also had, which is still one request.
constexpr std::chrono::milliseconds kEcho(500);

}  // namespace

Requests::Requests(std::vector<int> signals)
    : watch_(std::move(signals), [this](int signal, pid_t /*sender*/) { receive(signal); }) {}

void Requests::receive(int signal) {
  stop(signal_name(signal));
  const std::lock_guard lock(mutex_);
  const Clock::time_point first = first_seen_.try_emplace(signal, Clock::now()).first->second;
  repeated_ = repeated_ || (signal != SIGUSR1 && Clock::now() > first + kEcho);
}

void Requests::stop(const std::string& by) {
  const std::lock_guard lock(mutex_);
  if (!stopped_by_.empty()) return;
  stopped_by_ = by;
  stopped_at_ = Clock::now();
}

SaveOutcome Requests::wait_for_save(bool stops, const std::function<bool()>& cancelled) {
  std::unique_lock lock(mutex_);
  if (stops) {
    stopped_for_good_ = true;
    lock.unlock();
    stop("a request");
    lock.lock();
  }
  const int64_t number = stops ? INT64_MAX : ++asked_;
  while (!answered_.wait_for(lock, 200ms, [&] { return closed_ || served_ >= number; })) {
    if (cancelled()) return {.error = "the call was cancelled"};
  }
  return outcome_;
}

std::string Requests::stopped_by() const {
  const std::lock_guard lock(mutex_);
  return stopped_by_;
}

bool Requests::is_stopped_for_good() const {
  const std::lock_guard lock(mutex_);
  return stopped_for_good_;
}

std::optional<std::string> Requests::reason_to_abort(bool training,
                                                     const std::function<bool()>& silent) const {
  std::unique_lock lock(mutex_);
  const std::string by = stopped_by_;
  if (by.empty()) return std::nullopt;
  if (!training) return by + " ended the job before its first step";
  if (repeated_) return "a second signal ended the job before it could save a checkpoint";
  const bool late = Clock::now() > stopped_at_ + kTimeToSave;
  lock.unlock();
  if (!late || !silent()) return std::nullopt;
  return fmt::format(
      "{} ended the job, which could not save a checkpoint, as a rank does not answer", by);
}

bool Requests::save_wanted() const {
  const std::lock_guard lock(mutex_);
  return asked_ > taken_;
}

int64_t Requests::take() {
  const std::lock_guard lock(mutex_);
  return taken_ = asked_;
}

void Requests::answer(int64_t taken, const SaveOutcome& outcome) {
  const std::lock_guard lock(mutex_);
  served_ = taken;
  outcome_ = outcome;
  answered_.notify_all();
}

void Requests::put_back() {
  const std::lock_guard lock(mutex_);
  taken_ = served_;
}

void Requests::close(const SaveOutcome& outcome) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  closed_ = true;
  outcome_ = outcome;
  answered_.notify_all();
}

}  // namespace shardwright::internal
