// Bad input gets status 2 and one message, before any worker starts.
#include <gmock/gmock.h>

#include "tests/launcher/command.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

void expect_refusal(const Outcome& outcome, const std::string& cause) {
  EXPECT_EQ(outcome.status, 2) << outcome.output;
  EXPECT_THAT(outcome.output, testing::StartsWith("shardwright: error: "));
  EXPECT_THAT(outcome.output, HasSubstr(cause));
  EXPECT_EQ(std::count(outcome.output.begin(), outcome.output.end(), '\n'), 1) << outcome.output;
}

// A worker starts only once its run has a folder for its log.
void expect_train_refused(const Variables& flags, const std::string& cause,
                          const Variables& environment = {}) {
  Training run(flags, environment);
  expect_refusal(run.process().wait(), cause);
  EXPECT_FALSE(fs::exists(run.out())) << cause;
}

TEST(BadInput, UnknownWords) {
  expect_train_refused({{"--model", "gpt5"}}, "gpt5");
  expect_train_refused({{"--lerning-rate", "1"}}, "unknown flag \"--lerning-rate\"");
  expect_train_refused({{"--precision", "fp8"}}, "--precision takes fp32|tf32|bf16-mixed|fp64");
  expect_train_refused({{"--parallel", "zp=2"}}, "zp");
  expect_refusal(run_command({"train", "--modle", "gpt2-mini"}), "--modle");
  expect_refusal(run_command({"trian"}), "unknown command \"trian\"");
  expect_refusal(run_command({}), "a command is required");
  expect_refusal(run_command({"train", "--model", "gpt2-mini"}), "--data is required");
}

TEST(BadInput, Numbers) {
  for (const char* value : {"0", "-3", "1.5", "ten", "0x10", "99999999999999999999"}) {
    for (const char* flag : {"--steps", "--seq", "--global-batch", "--devices"}) {
      expect_train_refused({{flag, value}}, std::string(flag) + " takes a whole number");
    }
  }
  for (const char* value : {"-1", "nan", "inf", "1e999"}) {
    expect_train_refused({{"--lr", value}}, "--lr takes a finite number");
  }
  expect_train_refused({{"--port", "65536"}}, "--port");
  expect_train_refused({{"--memory", "lots"}}, "--memory");
  expect_train_refused({{"--lr-schedule", "cosine"}, {"--warmup-steps", "5"}, {"--steps", "5"}},
                       "--warmup-steps 5");
}

TEST(BadInput, DataFiles) {
  const ScratchFolder folder;
  expect_train_refused({{"--data", folder.path() / "absent.txt"}}, "absent.txt");
  expect_train_refused({{"--data", folder.write("nothing.txt", "")}}, "empty");
  expect_train_refused({{"--data", folder.write("eight.txt", "12345678")}}, "short");
  expect_train_refused({{"--data", folder.path()}}, "directory");

  // The last of a thousand 16-bit tokens is 300.
  const std::string tokens = std::string(1998, '\0') + "\x2c\x01";
  expect_train_refused({{"--data", folder.write("tokens.bin", tokens)}}, "300");
}

TEST(BadInput, Layouts) {
  expect_train_refused({{"--devices", "4"}, {"--parallel", "dp=3,tp=2"}}, "multiply to 6");
  expect_train_refused({{"--parallel", "pp=5"}}, "4 layers");
  expect_train_refused({{"--parallel", "tp=8"}}, "4 attention heads");
  expect_train_refused({{"--parallel", "dp=300"}, {"--global-batch", "300"}}, "at most 256");
  expect_train_refused({{"--device", "cuda"}}, "GPU", {{"CUDA_VISIBLE_DEVICES", ""}});
  expect_train_refused({{"--devices", "2"}}, "SHARDWRIGHT_CACHE_SIZE",
                       {{"SHARDWRIGHT_CACHE_SIZE", "much"}});
}

TEST(BadInput, AJobThatCannotFit) {
  expect_train_refused({{"--global-batch", "1000000"}, {"--seq", "1024"}, {"--parallel", "dp=1"}},
                       "this host has");
  expect_train_refused({{"--memory", "10MB"}}, "--memory is");
  expect_refusal(run_command({"verify", "--model", "gpt2-mini", "--global-batch", "1000000"}),
                 "too large to verify");
}

TEST(BadInput, AnOutThatCannotBeAFolder) {
  const ScratchFolder folder;
  const std::string file = folder.write("file", "mine");
  expect_refusal(run_command(Training::arguments({{"--out", file}})), "is not a folder");
  expect_refusal(run_command(Training::arguments({{"--out", file + "/run"}})), "cannot make --out");
  EXPECT_EQ(file_contents(file), "mine");
}

TEST(BadInput, StatusOfWhatIsNoRun) {
  const ScratchFolder folder;
  expect_refusal(run_command({"status", folder.path()}), "holds no run");
  folder.write("metrics.jsonl", "");
  folder.write("status.json", "{\"version\": 1, \"sta");
  expect_refusal(run_command({"status", folder.path()}), "damaged");
  folder.write("status.json", "{\"version\": 2}");
  expect_refusal(run_command({"status", folder.path()}), "newer");
}

TEST(BadInput, ARunIsNeverOverwritten) {
  Training first(Variables{{"--steps", "2"}});
  const std::string metrics = file_contents(first.finish().out() / "metrics.jsonl");
  expect_refusal(run_command(Training::arguments({{"--out", first.out()}})), "already holds a run");
  EXPECT_EQ(file_contents(first.out() / "metrics.jsonl"), metrics);
  EXPECT_EQ(first.status().at("state"), "done");
}

TEST(BadInput, OfJobsThatRaceForOneOutOnlyOneRuns) {
  const ScratchFolder folder;
  folder.write("notes.txt", "not a run");
  const Words command = Training::arguments({{"--out", folder.path()}, {"--steps", "2"}});
  std::array<Process, 3> jobs = {Process(command), Process(command), Process(command)};
  std::vector<int> statuses;
  statuses.reserve(jobs.size());
  for (Process& job : jobs) statuses.push_back(job.wait().status);
  EXPECT_THAT(statuses, testing::UnorderedElementsAre(0, 2, 2));
  EXPECT_EQ(run_for_json({"status", folder.path()}).at("step"), 2);
  EXPECT_EQ(file_contents(folder.path() / "notes.txt"), "not a run");
}

}  // namespace
}  // namespace shardwright::internal
