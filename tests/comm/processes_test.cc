// MPI and NCCL, with a process for each rank.
#include <fcntl.h>
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "comm/transports.h"
#include "kernels/devices.h"
#include "tests/files.h"

namespace shardwright::internal {
namespace {

using ::testing::AllOf;
using testing::Each;
using testing::Field;
using ::testing::HasSubstr;
using Command = std::vector<std::string>;

constexpr int kTimedOut = 124;

struct Outcome {
  int status = 0;
  std::string output;
};

std::string rank_program() {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename("comm_rank");
}

// Runs the commands at the same time, for two minutes at most.
std::vector<Outcome> run_together(std::vector<Command> commands) {
  const ScratchFolder logs;
  std::vector<pid_t> children;
  for (Command& command : commands) {
    command.insert(command.begin(), {"timeout", "--kill-after=5", "120"});
    std::vector<char*> argv;
    for (std::string& word : command) argv.push_back(word.data());
    argv.push_back(nullptr);
    const std::string log = logs.path() / std::to_string(children.size());
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, 1, log.c_str(), O_WRONLY | O_CREAT, 0600);
    posix_spawn_file_actions_adddup2(&files, 1, 2);
    const int failed =
        posix_spawnp(&children.emplace_back(), argv[0], &files, nullptr, argv.data(), environ);
    posix_spawn_file_actions_destroy(&files);
    if (failed != 0) throw Error("cannot start " + command[0]);
  }
  std::vector<Outcome> outcomes;
  for (const pid_t child : children) {
    int status = 0;
    waitpid(child, &status, 0);
    outcomes.push_back({WIFEXITED(status) ? WEXITSTATUS(status) : -1,
                        file_contents(logs.path() / std::to_string(outcomes.size()))});
  }
  return outcomes;
}

class Mpi : public testing::Test {
 protected:
  // A host that runs a bundle may have none.
  void SetUp() override {
    if (run_together({{"mpirun", "--version"}})[0].status != 0) GTEST_SKIP() << "no mpirun";
  }

  static Outcome play(const std::string& scenario, int ranks, int64_t chunk = kMpiChunkBytes) {
    const ScratchFolder shared_memory;
    Command command = {"mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"};
    for (const auto& [name, value] : std::map<std::string, std::string>{
             {"pml", "ob1"},
             {"btl", "self,vader"},
             {"oob_tcp_if_include", "lo"},
             {"mpi_yield_when_idle", "1"},
             {"orte_tmpdir_base", shared_memory.path()},
             {"btl_vader_backing_directory", shared_memory.path()}}) {
      command.insert(command.end(), {"--mca", name, value});
    }
    command.insert(command.end(),
                   {"-n", std::to_string(ranks), rank_program(), scenario, std::to_string(chunk)});
    return run_together({command})[0];
  }

  static void expect_passed(const Outcome& outcome) {
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    EXPECT_THAT(outcome.output, HasSubstr("passed"));
  }

  static void expect_failed(const Outcome& outcome, const std::string& why) {
    EXPECT_THAT(outcome.status, AllOf(testing::Gt(0), testing::Ne(kTimedOut)));
    EXPECT_THAT(outcome.output, AllOf(HasSubstr(why), testing::Not(HasSubstr("passed"))));
  }
};

TEST_F(Mpi, PassesTheSuite) {
  for (const int ranks : {1, 2, 5, 8}) expect_passed(play("suite", ranks));
}

// 1,003 bytes is a multiple of no element, and cuts 250 floats in one piece and 251 in two.
TEST_F(Mpi, PassesTheSuiteInSmallChunks) { expect_passed(play("suite", 3, 1003)); }

TEST_F(Mpi, SendsMoreBytesThanAnIntCounts) { expect_passed(play("huge", 2)); }

TEST_F(Mpi, ASmallSendIsNotBufferedAndAnAbortEndsIt) {
  expect_failed(play("both-send", 2), "aborted its communication");
}

TEST_F(Mpi, ARankThatThrowsEndsTheJob) { expect_failed(play("one-throws", 3), "rank 1 gives up"); }

TEST(MpiChunk, MustFitAnInt) {
  EXPECT_THROW(make_mpi_communicator(0), ValueError);
  EXPECT_THROW(make_mpi_communicator(int64_t{1} << 31), ValueError);
}

class Nccl : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  }

  static std::vector<Outcome> play(const std::string& scenario, int ranks) {
    const ScratchFolder folder;
    std::vector<Command> commands;
    for (int rank = 0; rank < ranks; ++rank) {
      Command& command = commands.emplace_back(Command{"env", "NCCL_SOCKET_IFNAME=lo"});
      // NCCL lets ranks share a GPU only if it takes them to be on different hosts.
      if (ranks > cuda_device_count()) {
        command.insert(command.end(), {fmt::format("NCCL_HOSTID={}", rank), "NCCL_IB_DISABLE=1"});
      }
      command.insert(command.end(), {rank_program(), scenario, folder.path() / "id",
                                     std::to_string(rank), std::to_string(ranks)});
    }
    return run_together(commands);
  }
};

TEST_F(Nccl, PassesTheSuite) {
  for (const int ranks : {1, 2, 3}) {
    for (const Outcome& outcome : play("suite", ranks)) {
      EXPECT_EQ(outcome.status, 0) << ranks << " ranks: " << outcome.output;
    }
  }
}

TEST_F(Nccl, AnAbortEndsAWait) {
  // The rank that is slower to abort may see its peer go first.
  EXPECT_THAT(play("both-receive", 2), Each(Field(&Outcome::status, 1)));
}

TEST(NcclCommunicator, NeedsACudaDevice) {
  EXPECT_THAT([] { make_nccl_communicator(std::string(128, 'x'), 0, 1, *make_reference_device()); },
              testing::ThrowsMessage<Error>(testing::ContainsRegex("needs (a|the) CUDA")));
}

}  // namespace
}  // namespace shardwright::internal
