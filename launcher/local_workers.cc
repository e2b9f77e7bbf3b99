#include "launcher/local_workers.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "core/error.h"
#include "core/module.h"
#include "kernels/devices.h"
#include "launcher/gpus.h"
#include "launcher/host.h"
#include "launcher/worker_log.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using Arguments = std::vector<std::string>;

// For dismissed workers to exit by themselves.
constexpr std::chrono::seconds kExitGrace(2);

fs::path find_worker_program(const fs::path& program) {
  if (!program.empty()) {
    if (access(program.c_str(), X_OK) == 0) return fs::absolute(program);
    throw ValueError(fmt::format("the workers' program {} cannot be run", program.string()));
  }
  const fs::path installed = installation() / "bin/shardwright";
  if (access(installed.c_str(), X_OK) == 0) return installed;
  if (auto found = find_program("shardwright", running_executable().parent_path())) return *found;
  throw ValueError(
      fmt::format("the workers' program is not {}, nor beside this executable, nor on PATH. Name "
                  "it in LaunchOptions::program.",
                  installed.string()));
}

Arguments mpirun_command(const fs::path& mpirun, int ranks, const fs::path& scratch) {
  Arguments command = {mpirun, "-n", std::to_string(ranks), "--host", "localhost"};
  // Bound ranks would each keep to one core, whatever their threads.
  command.insert(command.end(), {"--oversubscribe", "--bind-to", "none", "--allow-run-as-root"});
  const std::vector<std::pair<std::string, std::string>> settings = {
      {"plm", "isolated"},
      {"pml", "ob1"},
      {"btl", "self,vader"},
      {"oob_tcp_if_include", "lo"},
      {"mpi_yield_when_idle", "1"},
      // A killed job leaves its files, so they go where the keeper removes them.
      {"orte_tmpdir_base", scratch},
      {"btl_vader_backing_directory", scratch},
  };
  for (const auto& [name, value] : settings) command.insert(command.end(), {"--mca", name, value});
  return command;
}

Arguments keeper_command(const LocalLaunch& launch, const Hub& hub, const fs::path& scratch,
                         const fs::path& logs) {
  const int copies = launch.mpirun.empty() ? hub.ranks() : 1;
  Arguments command = {launch.program,         "keeper", "--scratch", scratch, "--copies",
                       std::to_string(copies), "--"};
  if (!launch.mpirun.empty()) {
    const Arguments mpirun = mpirun_command(launch.mpirun, hub.ranks(), scratch);
    command.insert(command.end(), mpirun.begin(), mpirun.end());
  }
  command.insert(command.end(), {launch.program, "worker", "--coordinator", hub.endpoint().address,
                                 "--logs", logs});
  if (!launch.mpirun.empty()) command.emplace_back("--under-mpirun");
  return command;
}

}  // namespace

LocalLaunch prepare_local_launch(const PlanData& plan, const fs::path& program) {
  const int ranks = plan.ranks();
  if (ranks > kMaxLocalWorkers) {
    throw ValueError(fmt::format("the job has {} devices, and one host runs at most {} workers",
                                 ranks, kMaxLocalWorkers));
  }
  LocalLaunch launch{.program = find_worker_program(program)};
  if (plan.device == DeviceKind::kCuda) {
    const int needed = workers_share_gpus() ? 1 : ranks;
    if (const int gpus = cuda_device_count(); gpus < needed) {
      throw ValueError(
          fmt::format("the job is for cuda and needs {} GPU(s), but {} can be used on this host",
                      needed, gpus));
    }
  } else if (ranks > 1) {
    launch.mpirun = find_program("mpirun").value_or("");
    if (launch.mpirun.empty()) {
      throw ValueError("several CPU workers need Open MPI's mpirun, which is not on PATH");
    }
  }
  return launch;
}

int threads_per_worker(int workers) { return std::max(1, usable_cores() / workers); }

LocalWorkers::Scratch::Scratch() {
  std::string pattern = fs::absolute(fs::temp_directory_path()) / "shardwright-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw_errno("cannot make " + pattern);
  path = pattern;
}

LocalWorkers::Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

LocalWorkers::LocalWorkers(Hub& hub, const LocalLaunch& launch, fs::path logs) : hub_(hub) {
  logs = logs.empty() ? scratch_.path : fs::absolute(logs);
  const fs::path log = logs / "start.log";
  std::error_code ignored;  // Opening the log says what is wrong.
  fs::create_directories(logs, ignored);
  const FileHandle output = open_file(log, O_WRONLY | O_CREAT | O_APPEND);

  auto sockets = make_socket_pair();
  socket_ = std::move(sockets[0]);
  keeper_ = spawn({.arguments = keeper_command(launch, hub, scratch_.path, logs),
                   .environment = {{kTokenVariable, hub.endpoint().token}},
                   .input = sockets[1].number(),
                   .output = output.number(),
                   .new_session = true});
  watcher_ = std::async(std::launch::async, [this, log] { watch(log); });
}

LocalWorkers::~LocalWorkers() {
  if (hub_.dismiss()) watcher_.wait_for(kExitGrace);
  shutdown(socket_.number(), SHUT_RDWR);
  wait_for_child(keeper_);
  watcher_.wait();
}

void LocalWorkers::watch(const fs::path& log) {
  const auto lose = [&](const std::string& what) {
    const std::string output = tail_of(log);
    hub_.lose_process(output.empty() ? what : what + ", after this output:\n" + output);
  };
  std::array<char, 512> message = {};
  while (true) {
    const ssize_t size = TEMP_FAILURE_RETRY(read(socket_.number(), message.data(), message.size()));
    if (size <= 0) break;
    lose(std::string(message.data(), size));
  }
  lose("the process that starts the workers has ended");
}

}  // namespace shardwright::internal
