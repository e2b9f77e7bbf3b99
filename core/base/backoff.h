// Waiting for something that can only be polled.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace shardwright::internal {

// Paces one polling loop: it yields at first, then sleeps for a small share of the time waited so
// far. So a short wait is prompt, and a long one leaves the core to others.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Backoff(Clock::duration longest_sleep) : longest_sleep_(longest_sleep) {}

  void pause() const {
    const Clock::duration waited = Clock::now() - start_;
    if (waited < std::chrono::microseconds(200)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 16, longest_sleep_));
    }
  }

 private:
  Clock::duration longest_sleep_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace shardwright::internal
