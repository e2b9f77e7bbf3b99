#include "launcher/start/supervised_process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/io/nvidia_libraries.h"
#include "core/op/registry.h"
#include "launcher/worker/worker_log.h"

namespace shardwright::internal {
namespace {

template <typename Value>
std::string flag(std::string_view name, const Value& value) {
  return fmt::format("--{}={}", name, value);
}

Arguments supervisor_command(const SupervisedCommand& command) {
  const SupervisorOptions& supervisor = command.supervisor;
  Arguments words = {command.program,
                     "supervisor",
                     flag("scratch", supervisor.scratch.string()),
                     flag("copies", supervisor.copies),
                     flag("first-rank", supervisor.first_rank),
                     flag("mpi-ranks", supervisor.mpi_ranks),
                     flag("ranks-per-task", supervisor.ranks_per_task),
                     flag("attempt", supervisor.attempt),
                     "--"};
  words.insert(words.end(), supervisor.command.begin(), supervisor.command.end());
  return words;
}

}  // namespace

std::vector<std::string> launcher_variables() {
  std::vector<std::string> prefixes = {"PMI_", "PMIX_", "SLURM_"};
  if (variable("OMPI_COMM_WORLD_SIZE")) {
    prefixes.insert(prefixes.end(),
                    {"OMPI_COMM_WORLD_", "OMPI_APP_CTX", "OMPI_NUM_APP_CTX", "OMPI_FIRST_RANKS",
                     "OMPI_UNIVERSE_SIZE", "OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix"});
  }
  return prefixes;
}

Arguments worker_command(const std::filesystem::path& program, const WorkerOptions& options) {
  Arguments words = {program,
                     "worker",
                     flag("job", options.job.string()),
                     flag("launch", options.launch),
                     flag("logs", options.logs.string()),
                     flag("attempt", options.attempt),
                     flag("ranks", options.ranks),
                     flag("patience", options.patience)};
  for (const std::filesystem::path& plugin : loaded_plugins())
    words.push_back(flag("plugin", plugin.string()));
  for (const std::string& folder : python_packages().folders)
    words.push_back(flag("python-packages", folder));
  if (options.device_by_default) words.emplace_back("--device-by-default");
  if (options.deterministic) words.emplace_back("--deterministic");
  if (options.under_mpirun) {
    words.emplace_back("--under-mpirun");
  } else {
    words.insert(words.end(),
                 {flag("siblings", options.siblings), flag("first-rank", options.first_rank),
                  flag("first-local-rank", options.first_local_rank)});
  }
  return words;
}

SupervisedProcess::SupervisedProcess(const SupervisedCommand& command,
                                     std::function<void(const std::string&)> lose) {
  std::error_code ignored;  // Opening the log says what is wrong.
  std::filesystem::create_directories(command.log.parent_path(), ignored);
  const FileHandle output = open_file(command.log, O_WRONLY | O_CREAT | O_APPEND);
  const off_t before = lseek(output.number(), 0, SEEK_END);

  auto sockets = make_socket_pair();
  socket_ = std::move(sockets[0]);
  std::map<std::string, std::string> environment;
  // NCCL's bootstrap and its sockets listen on the interface that it picks, and it shuns loopback.
  if (command.is_whole_job_here && !variable("NCCL_SOCKET_IFNAME"))
    environment["NCCL_SOCKET_IFNAME"] = "lo";
  supervisor_ = spawn({.arguments = supervisor_command(command),
                       .environment = environment,
                       .without = command.without,
                       .input = sockets[1].number(),
                       .output = output.number(),
                       .new_session = true});
  const auto report = [lose = std::move(lose), log = command.log, before](const std::string& what) {
    const std::string printed = tail_of(log, before);
    lose(printed.empty() ? what : what + ", after this output:\n" + printed);
  };
  watcher_ = std::async(std::launch::async, [this, report] {
    std::array<char, 512> message = {};
    while (true) {
      const ssize_t size =
          TEMP_FAILURE_RETRY(read(socket_.number(), message.data(), message.size()));
      if (size <= 0) break;
      report(std::string(message.data(), size));
    }
    report("the process that starts the workers has ended");
  });
}

SupervisedProcess::~SupervisedProcess() {
  shutdown(socket_.number(), SHUT_RDWR);
  wait_for_child(supervisor_);
  watcher_.wait();
}

bool SupervisedProcess::wait_for(Seconds limit) const {
  return watcher_.wait_for(limit) == std::future_status::ready;
}

}  // namespace shardwright::internal
