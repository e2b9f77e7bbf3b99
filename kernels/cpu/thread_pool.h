// The threads of one CPU device.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shardwright::internal {

// Idle threads poll for a moment and then sleep, since several ranks may share a few cores.
class ThreadPool {
 public:
  // The caller of `run` is one of the `threads`.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls `work(task, thread)` for each task, on any thread, and waits. Rethrows the first failure.
  // One thread calls this at a time, and `work` does not. Tasks start in order.
  void run(int64_t tasks, const std::function<void(int64_t, int)>& work);

 private:
  void serve(int thread);
  void take_tasks(int thread);
  template <typename Ready>
  std::unique_lock<std::mutex> wait(std::condition_variable& signal, Ready ready);

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  const std::function<void(int64_t, int)>* work_ = nullptr;  // Null once helpers may not join.
  int64_t tasks_ = 0;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::atomic<int64_t> next_task_ = 0;
  std::atomic<uint64_t> round_ = 0;
  std::atomic<int> joined_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace shardwright::internal
