// However a job ends, it says why, and leaves nothing behind.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <csignal>
#include <cstring>

#include "runtime/checkpoint/checkpoint.h"
#include "tests/launcher/command.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

Variables endless(int devices) {
  return {{"--devices", std::to_string(devices)}, {"--steps", "1000000"}};
}

// The files that the processes have mapped from /dev/shm.
std::vector<std::string> segments_of(const std::vector<pid_t>& processes) {
  std::vector<std::string> segments;
  for (const pid_t process : processes) {
    std::ifstream maps("/proc/" + std::to_string(process) + "/maps");
    for (std::string line; std::getline(maps, line);) {
      if (const size_t at = line.find("/dev/shm/"); at != std::string::npos) {
        segments.push_back(line.substr(at));
      }
    }
  }
  return segments;
}

// A job that has done a step, and all that it then holds.
struct RunningJob {
  explicit RunningJob(int devices)
      : run(endless(devices)),
        workers(run.wait_for_step(1).status().at("workers")),
        family(descendants_of(run.process().pid())),
        segments(segments_of(family)) {
    EXPECT_EQ(workers.size(), devices);
    for (const Json& worker : workers) EXPECT_THAT(family, testing::Contains(worker.at("pid")));
  }

  void signal_launcher(int signal) { ASSERT_EQ(kill(run.process().pid(), signal), 0); }
  void signal_rank(int rank, int signal) { ASSERT_EQ(kill(workers[rank].at("pid"), signal), 0); }

  Outcome wait_for_clean_end() {
    Outcome outcome = run.process().wait();
    EXPECT_TRUE(all_end(family));
    EXPECT_TRUE(fs::is_empty(run.process().temporary()));
    for (const std::string& segment : segments) EXPECT_FALSE(fs::exists(segment)) << segment;
    return outcome;
  }

  Training run;
  Json workers;
  std::vector<pid_t> family;
  std::vector<std::string> segments;
};

TEST(Signals, SaveACheckpointAndStopOnlyTheirOwnJob) {
  RunningJob bystander(1);
  bystander.signal_launcher(SIGSTOP);  // So that it takes no core.
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) {
    SCOPED_TRACE(strsignal(signal));
    RunningJob job(2);
    job.signal_launcher(signal);
    const Outcome outcome = job.wait_for_clean_end();
    ASSERT_EQ(outcome.status, 75) << outcome.output;
    const Json status = job.run.status();
    EXPECT_EQ(status.at("state"), "stopped");
    EXPECT_EQ(status.at("step"), job.run.metrics().size());
    Checkpoint checkpoint(checkpoint_folder(job.run.out(), status.at("step")));
    checkpoint.verify();
    EXPECT_EQ(checkpoint.state().step, status.at("step"));
  }
  bystander.signal_launcher(SIGCONT);
  bystander.run.wait_for_step(bystander.run.metrics().size() + 3);
}

TEST(Signals, OneToAWorkerAloneAlsoSavesAndStops) {
  for (const int signal : {SIGTERM, SIGUSR1}) {
    RunningJob job(2);
    job.signal_rank(1, signal);
    const Outcome outcome = job.wait_for_clean_end();
    EXPECT_EQ(outcome.status, 75) << outcome.output;
    EXPECT_THAT(outcome.output, testing::ContainsRegex("Stopped by SIG(TERM|USR1) to rank 1 "));
  }
}

TEST(Signals, AKilledLauncherLeavesNothingEvenIfAWorkerIsFrozen) {
  for (const int devices : {1, 3}) {
    RunningJob job(devices);
    job.signal_rank(devices - 1, SIGSTOP);
    job.signal_launcher(SIGKILL);
    EXPECT_EQ(job.wait_for_clean_end().status, -SIGKILL);
    const Json status = job.run.status();
    EXPECT_EQ(status.at("state"), "failed");
    EXPECT_EQ(status.at("error"), "its launcher was killed");
    EXPECT_EQ(status.at("step"), job.run.metrics().size());
    EXPECT_EQ(status.at("workers").size(), devices);
  }
}

TEST(Signals, AJobThatCannotSaveStillEnds) {
  RunningJob job(2);
  job.signal_rank(1, SIGSTOP);
  job.signal_launcher(SIGTERM);
  EXPECT_EQ(job.run.status().at("state"), "running");
  const Outcome outcome = job.wait_for_clean_end();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output, HasSubstr("could not save a checkpoint"));
}

TEST(Signals, ASecondOneEndsTheJobAtOnce) {
  RunningJob job(2);
  job.signal_rank(1, SIGSTOP);
  eventually([&] {
    job.signal_launcher(SIGINT);
    return job.run.process().ended();
  });
  EXPECT_THAT(job.wait_for_clean_end().output, HasSubstr("a second signal"));
}

TEST(Signals, WhileWorkersStart) {
  for (const int signal : {SIGTERM, SIGKILL}) {
    Training run(endless(3));
    std::vector<pid_t> family;
    ASSERT_TRUE(eventually([&] {
      family = descendants_of(run.process().pid());
      return family.size() >= 3 || run.process().ended();
    }));
    kill(run.process().pid(), signal);
    EXPECT_THAT(run.process().wait().status, testing::AnyOf(1, 75, -SIGKILL));
    EXPECT_TRUE(all_end(family));
    EXPECT_TRUE(fs::is_empty(run.process().temporary()));
  }
}

TEST(DeadWorker, IsNamedAndItsVictimsAreNot) {
  for (const int rank : {0, 2}) {
    RunningJob job(3);
    job.signal_rank(rank, SIGKILL);
    const Outcome outcome = job.wait_for_clean_end();
    EXPECT_EQ(outcome.status, 1);
    const std::string culprit =
        fmt::format("rank {} (pid {} ", rank, job.workers[rank].at("pid").dump());
    EXPECT_THAT(outcome.output, HasSubstr("error: " + culprit));
    EXPECT_THAT(outcome.output, testing::Not(HasSubstr("rank 1 (")));
    EXPECT_THAT(outcome.output,
                testing::ContainsRegex("The others were:\n  ranks? [01].*waiting in"));
    EXPECT_THAT(job.run.status().at("error").get<std::string>(), HasSubstr(culprit));
  }
}

TEST(DeadWorker, ItsLastErrorIsShown) {
  RunningJob job(1);
  job.signal_rank(0, SIGABRT);
  EXPECT_THAT(job.wait_for_clean_end().output,
              testing::ContainsRegex("rank 0 .* died, and its log ends: Aborted"));
}

TEST(DeadWorker, OneThatCannotSaveSaysWhy) {
  RunningJob job(2);
  fs::remove(job.run.out() / "checkpoints");
  std::ofstream(job.run.out() / "checkpoints") << "in the way";
  job.signal_launcher(SIGTERM);
  const Outcome outcome = job.wait_for_clean_end();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output, testing::ContainsRegex("rank [01] .* failed: .*checkpoints"));
}

TEST(NonFiniteLoss, StopsTheJobAndNamesTheStep) {
  Training run(Variables{{"--devices", "2"}, {"--lr", "1e30"}, {"--steps", "50"}});
  const Outcome outcome = run.process().wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output,
              HasSubstr(fmt::format("not finite at step {} ", run.metrics().size() + 1)));
  EXPECT_GE(run.metrics().size(), 1);
  EXPECT_EQ(run.status().at("checkpoint_step"), run.metrics().size());
  EXPECT_EQ(run.status().at("state"), "failed");
}

}  // namespace
}  // namespace shardwright::internal
