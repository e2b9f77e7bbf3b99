#include "comm/serial_queue.h"

#include "comm/collective.h"

namespace shardwright::internal {

SerialQueue::SerialQueue() : thread_([this] { serve(); }) {}

SerialQueue::~SerialQueue() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  pushed_.notify_one();
  thread_.join();
}

int64_t SerialQueue::push(std::function<void()> job) {
  std::unique_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  const int64_t ticket = ++started_;
  lock.unlock();
  pushed_.notify_one();
  return ticket;
}

void SerialQueue::wait(int64_t ticket) {
  std::unique_lock lock(mutex_);
  check_ticket(ticket, started_);
  progressed_.wait(lock, [&] { return error_ || finished_ >= ticket; });
  if (error_) std::rethrow_exception(error_);
}

void SerialQueue::drain() {
  std::unique_lock lock(mutex_);
  progressed_.wait(lock, [&] { return error_ || finished_ == started_; });
}

bool SerialQueue::settled() {
  const std::lock_guard lock(mutex_);
  return finished_ == started_;
}

void SerialQueue::serve() {
  std::unique_lock lock(mutex_);
  while (!error_) {
    pushed_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    try {
      job();
      lock.lock();
      ++finished_;
    } catch (...) {
      lock.lock();
      error_ = std::current_exception();
    }
    progressed_.notify_all();
  }
}

}  // namespace shardwright::internal
