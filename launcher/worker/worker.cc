#include "launcher/worker/worker.h"

#include <fmt/format.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <mutex>
#include <thread>

#include "core/base/error.h"
#include "core/io/nvidia_libraries.h"
#include "launcher/os/host.h"
#include "launcher/os/process.h"
#include "launcher/os/signals.h"
#include "launcher/rpc/client.h"
#include "launcher/rpc/client_stream.h"
#include "launcher/rpc/network.h"
#include "launcher/rpc/wire.h"
#include "launcher/start/supervisor.h"
#include "launcher/worker/gpus.h"
#include "launcher/worker/monitor.h"
#include "launcher/worker/rank.h"
#include "launcher/worker/worker_log.h"

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;

// The worker exits after this long even if NCCL's abort hangs.
constexpr unsigned kAbortSeconds = 3;

// Reads commands on a thread of its own, which therefore sees the coordinator go whatever the rank
// is doing.
class Inbox {
 public:
  Inbox(WorkerStream& client_stream, Rank& rank)
      : reader_([this, &client_stream, &rank] { read_until_exit(client_stream, rank); }) {}

  Envelope<rpc::Command> take() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [&] { return !envelopes_.empty(); });
    Envelope<rpc::Command> envelope = std::move(envelopes_.front());
    envelopes_.pop_front();
    return envelope;
  }

 private:
  void read_until_exit(WorkerStream& client_stream, Rank& rank) {
    while (auto envelope = client_stream.receive()) {
      if (envelope->body.has_hold()) {
        rank.hold(envelope->body.hold());
        continue;
      }
      const std::lock_guard lock(mutex_);
      envelopes_.push_back(std::move(*envelope));
      filled_.notify_one();
      if (envelopes_.back().body.has_exit()) return;
    }
    alarm(kAbortSeconds);
    rank.abort();
    note("leaving, as the coordinator has gone or ended the job. " + client_stream.finish().why);
    std::_Exit(EXIT_FAILURE);
  }

  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<Envelope<rpc::Command>> envelopes_;
  std::jthread reader_;
};

int required_number(const char* name) {
  const std::optional<std::string> value = variable(name);
  if (!value)
    throw ValueError(fmt::format("{} is not set: only a launcher can start a worker", name));
  return std::stoi(*value);
}

RankPosition find_position(const WorkerOptions& options) {
  if (options.under_mpirun) {
    return {required_number("OMPI_COMM_WORLD_RANK"), options.ranks,
            required_number("OMPI_COMM_WORLD_LOCAL_RANK"),
            required_number("OMPI_COMM_WORLD_LOCAL_SIZE")};
  }
  const int copy = required_number(kRankVariable);
  return {options.first_rank + copy, options.ranks, options.first_local_rank + copy,
          options.siblings};
}

Endpoint find_coordinator(const WorkerOptions& options) {
  std::optional<JobFile> job;
  // A network file system may show a new file late.
  for (const auto deadline = Clock::now() + 5s;
       !(job = read_job_file(options.job)) || job->launch != options.launch;) {
    if (Clock::now() > deadline) {
      throw Error(
          fmt::format("the host {} does not see this job's {}. Every host must share --out.",
                      host_name(), (options.job / kJobFile).string()));
    }
    std::this_thread::sleep_for(100ms);
  }
  std::optional<Endpoint> endpoint;
  // A connection can fail for a passing reason.
  for (const auto deadline = Clock::now() + 5s; !(endpoint = choose_address(job->endpoint, 10s));
       std::this_thread::sleep_for(500ms)) {
    if (Clock::now() > deadline) throw Error(describe_unreachable(job->endpoint));
  }
  // Open MPI shuns loopback unless it is told.
  if (is_loopback(endpoint->address) && !variable("OMPI_MCA_btl_tcp_if_exclude"))
    setenv("OMPI_MCA_btl_tcp_if_include", "lo", /*replace=*/0);
  // A killed rank leaves its shared memory, and whoever started it removes this folder.
  if (const auto session = variable("OMPI_MCA_orte_jobfam_session_dir"))
    setenv("OMPI_MCA_btl_vader_backing_directory", session->c_str(), /*replace=*/0);
  return *endpoint;
}

rpc::Report hello(const WorkerOptions& options, int rank, const std::string& address) {
  rpc::Report report;
  rpc::Report::Hello& hello = *report.mutable_hello();
  hello.set_version(version());
  hello.set_rank(rank);
  hello.set_host(host_name());
  hello.set_pid(getpid());
  hello.set_log(rank_log(options.logs, rank));
  hello.set_attempt(options.attempt);
  hello.set_address(address);
  hello.set_machine(as_utf8(machine_id()));
  return report;
}

void beat(const std::stop_token& stop, WorkerStream& client_stream, const Gauges& gauges,
          Seconds interval) {
  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  do {
    client_stream.send(gauges.heartbeat());
  } while (!stopped.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); }));
}

void report_failure(WorkerStream& client_stream, const std::exception& error) {
  const bool no_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  const std::string why = no_memory ? "out of memory" : error.what();
  std::cerr << why << '\n';
  rpc::Report report;
  report.mutable_failure();
  client_stream.send(report, why);
}

}  // namespace

void run_worker(const WorkerOptions& options) {
  RankPosition position = find_position(options);
  position.device_by_default = options.device_by_default;
  prepare_gpu_worker(position.rank, options.deterministic);
  set_python_packages({options.python_packages});
  const Endpoint endpoint = find_coordinator(options);
  open_log(rank_log(options.logs, position.rank));
  note(fmt::format("rank {} of Shardwright {} is pid {} on {}", position.rank, version(), getpid(),
                   host_name()));

  Gauges gauges;
  const Monitor monitor(endpoint, position.rank, gauges);
  WorkerStream client_stream(endpoint, Seconds(options.patience));
  client_stream.send(hello(options, position.rank, monitor.address()));
  // A scheduler signals every process of a job, and the coordinator decides when it stops.
  const SignalWatch signals({SIGTERM, SIGUSR1}, [&](int signal, pid_t sender) {
    // mpirun sends SIGTERM to the survivors when another rank dies, and that is no request to stop.
    if (options.under_mpirun && signal == SIGTERM && sender == getppid()) return;
    rpc::Report report;
    report.set_signal(signal);
    client_stream.send(report);
  });
  const std::jthread heart([&](const std::stop_token& stop) {
    beat(stop, client_stream, gauges, heartbeat_interval(position.ranks));
  });
  Rank rank(position, client_stream, gauges);
  Inbox inbox(client_stream, rank);
  // A rank that has failed stays until the job is ended, so that its peers do not fail too.
  bool failed = false;
  for (auto envelope = inbox.take(); !envelope.body.has_exit(); envelope = inbox.take()) {
    try {
      if (!failed) rank.obey(envelope.body, envelope.attachment);
    } catch (const std::exception& error) {
      failed = true;
      report_failure(client_stream, error);
    }
  }
  note(fmt::format("dismissed; its peak resident memory was {} bytes", peak_resident_bytes()));
}

}  // namespace shardwright::internal
