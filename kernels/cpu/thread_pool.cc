#include "kernels/cpu/thread_pool.h"

#include <chrono>
#include <utility>

namespace shardwright::internal {
namespace {

// About what it costs to put a thread to sleep and wake it, and longer than the gap between calls.
constexpr std::chrono::microseconds kPollTime{100};

}  // namespace

ThreadPool::ThreadPool(int threads) {
  for (int thread = 1; thread < threads; ++thread) {
    helpers_.emplace_back([this, thread] { serve(thread); });
  }
}

ThreadPool::~ThreadPool() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++round_;
  }
  posted_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

template <typename Ready>
std::unique_lock<std::mutex> ThreadPool::wait(std::condition_variable& signal, Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kPollTime;
  while (!ready() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  std::unique_lock lock(mutex_);
  signal.wait(lock, ready);
  return lock;
}

void ThreadPool::run(int64_t tasks, const std::function<void(int64_t, int)>& work) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int64_t task = 0; task < tasks; ++task) work(task, 0);
    return;
  }
  {
    std::lock_guard lock(mutex_);
    work_ = &work;
    tasks_ = tasks;
    next_task_ = 0;
    ++round_;
  }
  posted_.notify_all();
  take_tasks(0);

  // Only helpers that took part are waited for, so one that has no core just now delays nothing.
  const auto lock = wait(finished_, [this] { return joined_ == 0; });
  work_ = nullptr;
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::serve(int thread) {
  for (uint64_t seen = 0;;) {
    auto lock = wait(posted_, [&] { return round_ != seen; });
    seen = round_;
    if (stopping_) return;
    if (work_ == nullptr) continue;
    ++joined_;
    lock.unlock();
    take_tasks(thread);
    lock.lock();
    if (--joined_ == 0) finished_.notify_one();
  }
}

void ThreadPool::take_tasks(int thread) {
  try {
    for (int64_t task = next_task_++; task < tasks_; task = next_task_++) (*work_)(task, thread);
  } catch (...) {
    std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
}

}  // namespace shardwright::internal
