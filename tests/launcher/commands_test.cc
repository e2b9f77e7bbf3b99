// What each subcommand prints and writes when all is well.
#include <gmock/gmock.h>

#include <cmath>
#include <numbers>

#include "launcher/rpc/endpoint.h"
#include "parallel/plan/plan_proto.h"
#include "runtime/checkpoint/checkpoint.h"
#include "tests/launcher/command.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using testing::ContainsRegex;
using ::testing::HasSubstr;

TEST(Train, LossFallsOnText) {
  Training run(Variables{{"--devices", "2"}, {"--seq", "32"}, {"--steps", "40"}});
  const std::vector<Json> metrics = run.finish().metrics();
  ASSERT_EQ(metrics.size(), 40);
  EXPECT_NEAR(metrics.front().at("loss"), std::log(256), 0.2);
  EXPECT_LT(metrics.back().at("loss"), 3.0);
  EXPECT_THAT(run.process().wait().output,
              ContainsRegex("step 40/40  loss [0-9.]+  [0-9]+ tokens/s  0:00 left\n"));
}

TEST(Train, WritesTheRun) {
  Training run({{"--parallel", "dp=2"},
                {"--steps", "6"},
                {"--lr", "0.002"},
                {"--lr-schedule", "Cosine"},
                {"--warmup-steps", "2"}});
  const std::vector<Json> metrics = run.finish().metrics();
  ASSERT_EQ(metrics.size(), 6);
  for (int step = 1; step <= 6; ++step) {
    const Json& line = metrics[step - 1];
    const double cosine = (1 + std::cos(std::numbers::pi * (step - 3) / 4)) / 2;
    EXPECT_EQ(line.at("step"), step);
    EXPECT_NEAR(line.at("lr"), 0.002 * (step <= 2 ? step / 2.0 : cosine), 1e-9);
    EXPECT_NEAR(line.at("tokens_per_s").get<double>() * line.at("step_ms").get<double>() / 1000,
                12 * 8, 1e-6);
  }

  EXPECT_EQ(parse_plan(file_contents(run.out() / "plan.bin")).ranks(), 2);
  EXPECT_THAT(file_contents(run.out() / "plan.txt"), HasSubstr("batch-parallel"));
  EXPECT_THAT(file_contents(run.out() / "logs/rank-1.log"), HasSubstr("dismissed"));
  EXPECT_EQ(Checkpoint(checkpoint_folder(run.out(), 6)).state().samples_seen, 6 * 12);
  EXPECT_TRUE(fs::is_empty(run.process().temporary()));
  EXPECT_THAT(run_command({"status", run.out()}).output, HasSubstr("done, at step 6 of 6"));
}

TEST(Train, TakesSeveralFilesAnyPathAndARepeatedFlag) {
  const ScratchFolder folder;
  const std::string odd = folder.write("a b $(c) 'd' \xff.txt", "12345");
  const fs::path out = folder.path() / "-x; {} \"y\" : \xfe";
  const Outcome outcome = run_command(
      Training::arguments({{"--data", odd}, {"--out", out}, {"--devices", "2"}, {"--steps", "1"}}) +
      Words{"--data", folder.write("more.txt", "6789"), "--steps", "2"});
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_EQ(run_for_json({"status", out}).at("step"), 2);
}

TEST(Status, FollowsALiveRun) {
  Training run(Variables{{"--devices", "2"}, {"--steps", "1000000"}});
  const Json status = run.wait_for_step(5).status();
  EXPECT_EQ(status.at("state"), "running");
  EXPECT_GE(status.at("metrics").at("step"), 5);
  ASSERT_EQ(status.at("workers").size(), 2);
  for (int rank = 0; rank < 2; ++rank) {
    const Json& worker = status.at("workers")[rank];
    EXPECT_EQ(worker.at("rank"), rank);
    EXPECT_EQ(worker.at("host").get<std::string>() + "\n",
              file_contents("/proc/sys/kernel/hostname"));
    for (const char* key : {"compute_ms", "comm_wait_ms", "data_wait_ms"}) {
      EXPECT_GT(worker.at(key), 0) << key;
    }
    EXPECT_GT(worker.at("peak_resident_bytes"), worker.at("planned").at("arena_bytes"));
  }
}

TEST(Status, ReadsAStoredRunOfVersionOne) {
  const Json status = run_for_json({"status", test_data("launcher/run-v1")});
  EXPECT_EQ(status.at("state"), "done");
  EXPECT_EQ(status.at("step"), 2);
  for (const char* command : {"status", "top"}) {
    EXPECT_THAT(run_command({command, test_data("launcher/run-v1")}).output,
                HasSubstr("done, at step 2 of 2"));
  }
}

TEST(Verify, ComparesALayoutWithOneDevice) {
  const Words command = {"verify", "--model", "gpt2-mini", "--seq", "8", "--global-batch", "12"};
  const Json result = run_for_json(command + Words{"--parallel", "dp=2,tp=2,pp=2"});
  EXPECT_EQ(result.at("ok"), true);
  EXPECT_GT(result.at("error"), 0) << "sums in another order round differently";
  EXPECT_LT(result.at("error"), 1e-9);
  EXPECT_THAT(run_command(command + Words{"--devices", "3", "--data", prose()}).output,
              HasSubstr("It matches one device"));
}

TEST(Help, ListsWhatUsersMayRun) {
  const Outcome help = run_command({"--help"});
  EXPECT_EQ(help.status, 0);
  EXPECT_THAT(help.output,
              AllOf(HasSubstr("  train "), HasSubstr("  plan "), HasSubstr("  verify "),
                    HasSubstr("  status "), testing::Not(HasSubstr("supervisor"))));
  EXPECT_THAT(run_command({"train", "--help"}).output,
              AllOf(HasSubstr("--global-batch"), HasSubstr("llama-mini")));
  EXPECT_EQ(run_command({"--version"}).output, "shardwright " + version() + "\n");
}

}  // namespace
}  // namespace shardwright::internal
