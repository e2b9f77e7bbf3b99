// A thread that runs jobs one at a time, in order.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace shardwright::internal {

// Once a job throws, no other runs, and every wait throws the same.
class SerialQueue {
 public:
  SerialQueue();
  // Waits for the running job, and drops the rest.
  ~SerialQueue();

  // Returns the job's ticket, counted from 1.
  int64_t push(std::function<void()> job);
  void wait(int64_t ticket);

  // Waits until nothing is running or will run.
  void drain();
  // Whether every job has finished, and none threw.
  bool settled();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable pushed_;
  std::condition_variable progressed_;
  std::deque<std::function<void()>> jobs_;
  int64_t started_ = 0;
  int64_t finished_ = 0;
  std::exception_ptr error_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shardwright::internal
