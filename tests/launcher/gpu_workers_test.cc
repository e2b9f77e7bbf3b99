// Worker processes on GPUs, with NCCL between them. One GPU is enough, since they share it.
#include <gmock/gmock.h>

#include <csignal>

#include "kernels/devices.h"
#include "tests/launcher/command.h"

namespace shardwright::internal {
namespace {

const Variables kShared = {{"SHARDWRIGHT_SHARE_GPUS", "1"}};

class GpuWorkers : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  }

  // The loss and the gradient norm of each step.
  static std::vector<double> train(Variables flags, const Variables& environment = kShared) {
    flags.insert({{"--device", "cuda"}, {"--steps", "10"}});
    std::vector<double> figures;
    for (const Json& step : Training(flags, environment).finish().metrics())
      figures.insert(figures.end(), {step.at("loss"), step.at("grad_norm")});
    return figures;
  }
};

TEST_F(GpuWorkers, MatchOneDeviceInFloat32) {
  const std::vector<double> want = train({{"--precision", "fp32"}});
  for (const char* parallel :
       {"dp=2", "tp=2", "pp=2", "dp=4", "dp=2,tp=2", "tp=2,pp=2", "dp=2,zero=3"}) {
    EXPECT_THAT(train({{"--precision", "fp32"}, {"--parallel", parallel}}),
                testing::Pointwise(testing::DoubleNear(1e-3), want))
        << parallel;
  }
}

TEST_F(GpuWorkers, RepeatBitForBitWhenAskedWithOrWithoutGraphs) {
  const Variables flags = {{"--deterministic", ""}, {"--seq", "256"}};
  EXPECT_EQ(train(flags), train(flags, {{"SHARDWRIGHT_CUDA_GRAPHS", "0"}}));
}

TEST_F(GpuWorkers, AKilledOneEndsTheJob) {
  Training run({{"--device", "cuda"}, {"--devices", "4"}, {"--steps", "1000000"}}, kShared);
  const Json workers = run.wait_for_step(3).status().at("workers");
  const std::vector<pid_t> family = descendants_of(run.process().pid());
  ASSERT_EQ(kill(workers[2].at("pid"), SIGKILL), 0);
  const Outcome outcome = run.process().wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output, testing::HasSubstr("rank 2"));
  EXPECT_TRUE(all_end(family));
}

TEST_F(GpuWorkers, AbortAndRestartAfterOneIsKilledOrFrozen) {
  const Variables flags = {
      {"--device", "cuda"}, {"--devices", "2"}, {"--deterministic", ""}, {"--steps", "300"}};
  const Json last = Training(flags, kShared).finish().metrics().back();
  for (const int signal : {SIGKILL, SIGSTOP}) {
    Variables with_restart = {
        {"--restarts", "1"}, {"--save-every", "2"}, {"--keep-last", "1"}, {"--hang-timeout", "20"}};
    with_restart.insert(flags.begin(), flags.end());
    Training run(with_restart, kShared);
    ASSERT_EQ(kill(run.wait_for_step(5).status().at("workers")[1].at("pid"), signal), 0);
    EXPECT_EQ(run.finish().metrics().back().at("loss"), last.at("loss"));
    EXPECT_EQ(run.status().at("restarts"), 1);
  }
}

}  // namespace
}  // namespace shardwright::internal
