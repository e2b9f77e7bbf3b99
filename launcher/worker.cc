#include "launcher/worker.h"

#include <fmt/format.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <mutex>
#include <thread>

#include "core/error.h"
#include "launcher/gpus.h"
#include "launcher/host.h"
#include "launcher/keeper.h"
#include "launcher/rank.h"
#include "launcher/uplink.h"
#include "launcher/wire.h"
#include "launcher/worker_log.h"

namespace shardwright::internal {
namespace {

// Reads commands on a thread of its own, which therefore sees the coordinator go whatever the rank
// is doing.
class Inbox {
 public:
  explicit Inbox(Uplink& uplink) : reader_([this, &uplink] { read_until_exit(uplink); }) {}

  Letter<rpc::Command> take() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [&] { return !letters_.empty(); });
    Letter<rpc::Command> letter = std::move(letters_.front());
    letters_.pop_front();
    return letter;
  }

 private:
  void read_until_exit(Uplink& uplink) {
    while (auto letter = uplink.receive()) {
      const std::lock_guard lock(mutex_);
      letters_.push_back(std::move(*letter));
      filled_.notify_one();
      if (letters_.back().body.has_exit()) return;
    }
    note("leaving, as the coordinator has gone or ended the job. " + uplink.finish());
    std::_Exit(EXIT_FAILURE);
  }

  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<Letter<rpc::Command>> letters_;
  std::jthread reader_;
};

std::string required_variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) {
    throw ValueError(fmt::format("{} is not set: only a launcher can start a worker", name));
  }
  return value;
}

int rank_from_environment(bool under_mpirun) {
  return std::stoi(required_variable(under_mpirun ? "OMPI_COMM_WORLD_RANK" : kRankVariable));
}

rpc::Report hello(int rank, const std::filesystem::path& log) {
  rpc::Report report;
  rpc::Report::Hello& hello = *report.mutable_hello();
  hello.set_version(version());
  hello.set_rank(rank);
  hello.set_host(host_name());
  hello.set_pid(getpid());
  hello.set_log(log);
  return report;
}

void report_failure(Uplink& uplink, const std::exception& error) {
  const bool no_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  const std::string why = no_memory ? "out of memory" : error.what();
  std::cerr << why << '\n';
  rpc::Report report;
  report.mutable_failure();
  uplink.send(report, why);
}

}  // namespace

void run_worker(const WorkerOptions& options) {
  const Endpoint endpoint{options.coordinator, required_variable(kTokenVariable)};
  unsetenv(kTokenVariable);  // The compilers that a worker starts have no use for it.
  const int number = rank_from_environment(options.under_mpirun);
  prepare_gpu_worker(number);
  const std::filesystem::path log = rank_log(options.logs, number);
  open_log(log);
  note(fmt::format("rank {} of Shardwright {} is pid {} on {}", number, version(), getpid(),
                   host_name()));

  Uplink uplink(endpoint);
  uplink.send(hello(number, log));
  Rank rank(number, uplink);
  Inbox inbox(uplink);
  // A rank that has failed stays until the job is ended, so that its peers do not fail too.
  bool failed = false;
  for (auto letter = inbox.take(); !letter.body.has_exit(); letter = inbox.take()) {
    try {
      if (!failed) rank.obey(letter.body, letter.attachment);
    } catch (const std::exception& error) {
      failed = true;
      report_failure(uplink, error);
    }
  }
  note(fmt::format("dismissed; its peak resident memory was {} bytes", peak_resident_bytes()));
}

}  // namespace shardwright::internal
