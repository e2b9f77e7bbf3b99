#include "launcher/start/task.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "core/base/error.h"
#include "launcher/os/host.h"
#include "launcher/os/signals.h"
#include "launcher/rpc/client.h"
#include "launcher/rpc/client_stream.h"
#include "launcher/start/supervised_process.h"

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;

struct Attendance {
  Endpoint endpoint;
  std::unique_ptr<TaskStream> client_stream;
};

// Returns nothing if it is worth trying again, since the job's file may be one that an earlier pod
// left.
std::optional<Attendance> try_to_attend(const TaskOptions& options, const JobFile& job) {
  const std::optional<Endpoint> endpoint = choose_address(job.endpoint, 5s);
  if (!endpoint || !fetch_status(*endpoint)) return std::nullopt;
  auto client_stream = std::make_unique<TaskStream>(*endpoint, options.hang_timeout);
  rpc::TaskReport report;
  report.mutable_hello()->set_version(version());
  report.mutable_hello()->set_task(options.environment.task->number);
  report.mutable_hello()->set_host(host_name());
  report.mutable_hello()->set_launch(job.launch);
  client_stream->send(report);
  if (client_stream->receive()) return Attendance{*endpoint, std::move(client_stream)};
  if (const auto ending = client_stream->finish(); ending.refused) throw Error(ending.why);
  return std::nullopt;
}

Attendance attend(const TaskOptions& options) {
  const SchedulerTask& task = *options.environment.task;
  std::string why = fmt::format(
      "task {} on {} does not see this job's {}. Every host must share --out. For a job of its own "
      "in each task, give --local.",
      task.number, host_name(), (options.folder / kJobFile).string());
  std::string rival_token;
  for (const auto deadline = Clock::now() + options.start_timeout; Clock::now() < deadline;
       std::this_thread::sleep_for(100ms)) {
    options.poll();
    const std::optional<JobFile> job = read_job_file(options.folder);
    if (job && job->launch == task.launch) {
      if (auto attendance = try_to_attend(options, *job)) return std::move(*attendance);
      why = describe_unreachable(job->endpoint);
    } else if (job && std::exchange(rival_token, job->endpoint.token) != job->endpoint.token) {
      options.rival();
    }
  }
  throw Error(why);
}

// This task's workers in one attempt.
class OwnWorkers {
 public:
  OwnWorkers(const TaskOptions& options, const Attendance& attendance,
             const rpc::TaskCommand::Begin& begin) {
    const SchedulerTask& task = *options.environment.task;
    const int copies = std::min(begin.ranks_per_task(), begin.ranks() - begin.first_rank());
    const std::filesystem::path logs = options.folder / "logs";
    write_job_file(scratch_.path(), {attendance.endpoint, task.launch});
    const Arguments worker =
        worker_command(options.environment.program,
                       {.job = scratch_.path(),
                        .launch = task.launch,
                        .logs = logs,
                        .attempt = begin.attempt(),
                        .ranks = begin.ranks(),
                        .patience = begin.hang_seconds(),
                        .siblings = copies,
                        .first_rank = begin.first_rank(),
                        .first_local_rank = task.local_number * begin.ranks_per_task(),
                        .device_by_default = begin.device_by_default(),
                        .deterministic = begin.deterministic()});
    const auto lose = [&client_stream = *attendance.client_stream,
                       attempt = begin.attempt()](const std::string& what) {
      rpc::TaskReport report;
      report.mutable_loss()->set_attempt(attempt);
      report.mutable_loss()->set_account(fmt::format("on {}, {}", host_name(), what));
      client_stream.send(report);
    };
    supervised_.emplace(SupervisedCommand{options.environment.program,
                                          {.command = worker,
                                           .copies = copies,
                                           .scratch = scratch_.path(),
                                           .first_rank = begin.first_rank(),
                                           .mpi_ranks = begin.mpi() ? begin.ranks() : 0,
                                           .ranks_per_task = begin.ranks_per_task(),
                                           .attempt = begin.attempt()},
                                          logs / fmt::format("start-{}.log", task.number),
                                          launcher_variables(),
                                          task.one_host},
                        lose);
  }

  void wait_for(Seconds grace) const { supervised_->wait_for(grace); }

 private:
  TemporaryFolder scratch_;
  std::optional<SupervisedProcess> supervised_;
};

}  // namespace

int serve_task(const TaskOptions& options) {
  raise_open_file_limit();
  const Attendance attendance = attend(options);
  TaskStream& client_stream = *attendance.client_stream;
  const SignalWatch signals(options.environment.task->number == 0
                                ? std::vector<int>()
                                : std::vector{SIGINT, SIGTERM, SIGHUP, SIGUSR1},
                            [&](int signal, pid_t /*sender*/) {
                              rpc::TaskReport report;
                              report.set_signal(signal);
                              client_stream.send(report);
                            });
  std::optional<OwnWorkers> workers;
  while (const auto envelope = client_stream.receive()) {
    const rpc::TaskCommand& command = envelope->body;
    if (command.has_exit_status()) return command.exit_status();
    if (workers) workers->wait_for(Seconds(command.end().grace_seconds()));
    workers.reset();
    if (command.has_begin()) workers.emplace(options, attendance, command.begin());
    if (command.has_roll_call()) {
      rpc::TaskReport report;
      report.set_roll_call(command.roll_call());
      client_stream.send(report);
    }
  }
  throw Error(fmt::format("task {} on {} has lost its coordinator: {}",
                          options.environment.task->number, host_name(),
                          client_stream.finish().why));
}

}  // namespace shardwright::internal
