#include "runtime/data/for_each_file.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace shardwright::internal {

void for_each_file(size_t count, const DataPoll& poll,
                   const std::function<void(size_t, const DataPoll&)>& work) {
  constexpr size_t kMostThreads = 16;
  constexpr size_t kFilesForAThread = 64;
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::map<size_t, std::exception_ptr> errors;
  const auto take_turns = [&](const DataPoll& own_poll) {
    for (size_t number = next++; number < count; number = next++) {
      try {
        if (own_poll) own_poll();
        work(number, own_poll);
      } catch (...) {
        // Every lower number has been taken already, and will be finished.
        next = count;
        const std::lock_guard lock(mutex);
        errors[number] = std::current_exception();
      }
    }
  };
  {
    std::vector<std::jthread> threads;
    for (size_t i = 1; i < std::min(kMostThreads, count / kFilesForAThread); ++i)
      threads.emplace_back([&] { take_turns({}); });
    take_turns(poll);
  }
  if (!errors.empty()) std::rethrow_exception(errors.begin()->second);
}

}  // namespace shardwright::internal
