#include "kernels/cpu/thread_pool.h"

#include <gmock/gmock.h>

#include <numeric>

#include "core/base/error.h"

namespace shardwright::internal {
namespace {

TEST(ThreadPool, RunsEveryTaskOnceOnThreadsThatItNumbers) {
  ThreadPool pool(4);
  for (int tasks = 0; tasks < 200; ++tasks) {
    std::vector<int> runs(tasks);
    std::vector<int> by_thread(pool.threads());
    pool.run(tasks, [&](int64_t task, int thread) {
      ++runs[task];
      ++by_thread.at(thread);
    });
    EXPECT_THAT(runs, testing::Each(1));
    EXPECT_EQ(std::accumulate(by_thread.begin(), by_thread.end(), 0), tasks);
  }
}

TEST(ThreadPool, HandsAFailureToTheCallerAndGoesOn) {
  ThreadPool pool(3);
  const auto fail = [](int64_t task, int) {
    if (task % 2 == 1) throw Error("odd");
  };
  EXPECT_THROW(pool.run(50, fail), Error);
  std::atomic<int64_t> sum = 0;
  pool.run(10, [&](int64_t task, int) { sum += task; });
  EXPECT_EQ(sum, 45);
}

}  // namespace
}  // namespace shardwright::internal
