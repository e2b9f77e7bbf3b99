#include "launcher/start/supervisor.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <map>

#include "core/base/error.h"
#include "launcher/os/process.h"
#include "launcher/rpc/client.h"
#include "launcher/start/pmix.h"

namespace shardwright::internal {
namespace {

constexpr int kLauncher = STDIN_FILENO;
// The socket outlives a launcher that has forked, so the supervisor also looks at its parent this
// often.
constexpr int kParentCheckMs = 500;

// Leaves no descendant and no scratch folder when it goes.
class Supervisor {
 public:
  explicit Supervisor(const SupervisorOptions& options) : options_(options) {
    // Orphaned descendants become this process's children, so none can slip away.
    prctl(PR_SET_CHILD_SUBREAPER, 1);
  }

  ~Supervisor() {
    do {
      for (const pid_t child : children_of(getpid())) kill(child, SIGKILL);
    } while (wait(nullptr) > 0);
    std::error_code ignored;
    std::filesystem::remove_all(options_.scratch, ignored);
  }

  void start() {
    const std::string program = std::filesystem::path(options_.command[0]).filename();
    if (options_.mpi_ranks > 0) serve_pmix();
    for (int copy = 0; copy < options_.copies; ++copy) {
      Spawn child{options_.command};
      const int rank = options_.first_rank + copy;
      if (options_.mpi_ranks > 0) child.environment = pmix_environment(rank);
      // A killed process leaves its temporary files.
      child.environment["TMPDIR"] = options_.scratch;
      child.environment[kRankVariable] = std::to_string(copy);
      running_[spawn(child)] = program == "mpirun" ? program : fmt::format("rank {}", rank);
    }
  }

  void report_exits() {
    int status = 0;
    for (pid_t child = 0; (child = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto copy = running_.extract(child);
      if (!copy) continue;
      const std::string message = copy.mapped() + " " + describe_exit(status);
      send(kLauncher, message.data(), message.size(), MSG_NOSIGNAL);
    }
    if (running_.empty()) shutdown(kLauncher, SHUT_WR);
  }

 private:
  void serve_pmix() const {
    PmixOptions pmix{.ranks = options_.mpi_ranks,
                     .ranks_per_task = options_.ranks_per_task,
                     .task = options_.first_rank / options_.ranks_per_task,
                     .scratch = options_.scratch};
    if (pmix.tasks() > 1) {
      pmix.gather = [endpoint = read_job_file(options_.scratch).value().endpoint,
                     attempt = options_.attempt](int round, const std::string& data) {
        return gather(endpoint, attempt, round, data);
      };
    }
    start_pmix(pmix);
  }

  const SupervisorOptions& options_;
  std::map<pid_t, std::string> running_;
};

// A file from which to read children's exits. Requests to end are blocked for good: they are for
// the launcher, which decides when the workers go.
FileHandle watch_children() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  FileHandle file(signalfd(-1, &signals, SFD_CLOEXEC));
  if (file.number() < 0) throw_errno("cannot watch the workers");
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) sigaddset(&signals, signal);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  return file;
}

}  // namespace

void run_supervisor(const SupervisorOptions& options) {
  struct stat input = {};
  if (fstat(kLauncher, &input) != 0 || !S_ISSOCK(input.st_mode)) {
    throw ValueError("only a launcher can start a supervisor");
  }
  const pid_t launcher = getppid();
  Supervisor supervisor(options);
  const FileHandle exits = watch_children();
  supervisor.start();

  std::array<pollfd, 2> files = {{{kLauncher, POLLIN, 0}, {exits.number(), POLLIN, 0}}};
  while (TEMP_FAILURE_RETRY(poll(files.data(), files.size(), kParentCheckMs)) >= 0 &&
         files[0].revents == 0 && getppid() == launcher) {
    signalfd_siginfo signal = {};
    if (files[1].revents != 0 && read(exits.number(), &signal, sizeof(signal)) > 0)
      supervisor.report_exits();
  }
}

}  // namespace shardwright::internal
