// Shows that steps do not wait for the coordinator, and what it spends on up to 1,024 workers.
//
// The first part stops the coordinator of a real job. The second uses light workers, which are
// threads of a few copies of this program. Each has its own connection, gets the real plan, and
// sends what a worker sends, from a worker's own gauges and outbox. For a step it only sleeps.
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/resource.h>

#include <condition_variable>
#include <csignal>
#include <ctime>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "launcher/os/host.h"
#include "launcher/os/process.h"
#include "launcher/rpc/channel.h"
#include "launcher/rpc/coordinator_server.h"
#include "launcher/run/run_status.h"
#include "launcher/shardwright.h"
#include "launcher/worker/gauges.h"
#include "launcher/worker/step_outbox.h"
#include "parallel/planned.h"
#include "proto/monitor.grpc.pb.h"

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;

constexpr auto kPause = 2s;
constexpr auto kLightStep = 100ms;
constexpr int kSteps = 100;
constexpr int kIdleSeconds = 8;
constexpr int kStatuses = 20;
constexpr int kWorkersInProcess = 256;

int64_t step_of_worker(const Endpoint& worker) {
  CallContext context(worker, 10s);
  rpc::WorkerStatus status;
  if (!rpc::Worker::Stub(open_channel(worker)).GetStatus(&context, {}, &status).ok())
    throw Error("a worker did not answer");
  return status.last_step().step();
}

// Returns whether steps went on, at no less than half their usual rate.
bool stop_a_coordinator() {
  const TemporaryFolder folder;
  const std::filesystem::path out = folder.path() / "run";
  write_atomically(folder.path() / "text", std::string(1000, 'x'));
  const FileHandle log = open_file(folder.path() / "log", O_WRONLY | O_CREAT);
  const pid_t job =
      spawn({.arguments = {running_executable().replace_filename("shardwright"), "train",
                           "--model=gpt2-mini", "--device=cpu", "--devices=2", "--parallel=dp=2",
                           "--global-batch=2", "--seq=8", "--steps=1000000000", "--data",
                           folder.path() / "text", "--out", out},
             .output = log.number()});
  std::optional<Endpoint> worker;
  for (const auto deadline = Clock::now() + 5min; !worker; std::this_thread::sleep_for(200ms)) {
    if (Clock::now() > deadline) throw Error("the job did not start");
    const auto file = read_job_file(out);
    const auto text = file ? fetch_status(file->endpoint) : std::nullopt;
    if (!text) continue;
    const auto status = nlohmann::json::parse(*text);
    if (status["step"] < 5) continue;
    worker = {status["workers"][1]["address"], file->endpoint.token};
  }
  const auto steps_in_pause = [&] {
    const int64_t before = step_of_worker(*worker);
    std::this_thread::sleep_for(kPause);
    return step_of_worker(*worker) - before;
  };
  const int64_t usual = steps_in_pause();
  kill(job, SIGSTOP);
  const int64_t stopped = steps_in_pause();
  kill(job, SIGCONT);
  kill(job, SIGTERM);
  wait_for_child(job);
  fmt::print("Steps in {} s: {} with the coordinator running, and {} with it stopped.\n\n",
             kPause.count(), usual, stopped);
  return stopped > 0 && 2 * stopped >= usual;
}

void sleep_through(const rpc::Command::Grant& grant, int rank, WorkerStream& client_stream,
                   Gauges& gauges) {
  std::optional<StepOutbox> outbox;
  if (rank == 0) outbox.emplace(client_stream);
  Clock::time_point end = Clock::now();
  for (int64_t step = grant.first(); step <= grant.last(); ++step) {
    gauges.activity()->set_step(step);
    gauges.activity()->enter(ActivityKind::kComputing);
    std::this_thread::sleep_until(end += kLightStep);
    rpc::StepMetrics metrics;
    metrics.set_step(step);
    metrics.set_compute_ms(kLightStep.count());
    gauges.add_step(metrics);
    if (step == 1) client_stream.send(gauges.heartbeat());
    rpc::Report::Outcome outcome;
    outcome.set_step(step);
    outcome.set_updated(true);
    outcome.set_seconds(Seconds(kLightStep).count());
    if (outbox) outbox->add(outcome);
  }
  gauges.activity()->enter(ActivityKind::kIdle);
}

void work(const Endpoint& coordinator, int rank, int ranks) {
  WorkerStream client_stream(coordinator);
  rpc::Report hello;
  hello.mutable_hello()->set_version(version());
  hello.mutable_hello()->set_rank(rank);
  hello.mutable_hello()->set_host(host_name());
  client_stream.send(hello);
  Gauges gauges;
  const std::jthread heart([&](const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any never;
    std::unique_lock lock(mutex);
    // Real workers do not start in the same instant, so their heartbeats are spread out.
    for (Seconds wait = heartbeat_interval(ranks) * rank / ranks;
         !never.wait_for(lock, stop, wait, [&] { return stop.stop_requested(); });
         wait = heartbeat_interval(ranks)) {
      client_stream.send(gauges.heartbeat());
    }
  });
  while (const auto envelope = client_stream.receive()) {
    if (envelope->body.has_exit()) return;
    if (envelope->body.has_grant())
      sleep_through(envelope->body.grant(), rank, client_stream, gauges);
    rpc::Report answer;
    *answer.mutable_done()->mutable_timing() = gauges.timing();
    client_stream.send(answer);
  }
  warn(fmt::format("rank {} lost the coordinator: {}", rank, client_stream.finish().why));
}

// This process's processor time, in milliseconds.
double spent_on(const std::function<void()>& part) {
  const std::clock_t before = std::clock();
  part();
  return 1e3 * static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
}

void measure(int workers) {
  models::Config config = models::preset("gpt2-mini");
  config.batch = workers;
  const Plan training =
      plan(models::build(config).loss,
           {.optimizer = optim::AdamW(), .devices = workers, .device = DeviceKind::kCpu});
  const std::shared_ptr<const PlanData> data = PlanAccess::get(training).data;
  RunStatus status;
  status.describe_job("light workers", kSteps, *data);
  CoordinatorServer coordinator_server(
      {.hooks = {.status = [&](const auto& views) { return status.to_json(views); }}});
  const TemporaryFolder folder;
  write_job_file(folder.path(), {coordinator_server.endpoint(), "bench"});
  const std::shared_ptr<WorkerGroup> worker_group =
      coordinator_server.new_worker_group({.ranks = workers});

  std::vector<pid_t> children;
  std::optional<Coordinator> coordinator;
  const double start = spent_on([&] {
    for (int first = 0; first < workers; first += kWorkersInProcess) {
      children.push_back(spawn({.arguments = {running_executable(), "light", folder.path(),
                                              std::to_string(first), std::to_string(workers)}}));
    }
    coordinator.emplace(*worker_group, data);
  });
  const double idle = spent_on([] { std::this_thread::sleep_for(kIdleSeconds * 1s); });
  std::ofstream lines(folder.path() / "metrics.jsonl");
  const double steps = spent_on([&] {
    coordinator->start_steps({.first = 1, .last = kSteps});
    while (const std::optional<StepReport> report = coordinator->next_step()) {
      const Metrics metrics{.step = report->step, .step_ms = report->took.count() * 1e3};
      status.set_step(metrics);
      lines << to_json(metrics) << '\n' << std::flush;
    }
  });
  const double statuses = spent_on([&] {
    for (int call = 0; call < kStatuses; ++call) {
      if (!fetch_status(coordinator_server.endpoint()))
        warn("a status did not come within its time limit");
    }
  });
  fmt::print("{:7} {:9.0f} {:10.1f} {:8.2f} {:17.4f} {:10.1f} {:11}\n", workers, start,
             idle / kIdleSeconds, steps / kSteps, steps / kSteps / workers, statuses / kStatuses,
             resident_bytes() >> 20);
  std::fflush(stdout);
  worker_group->dismiss();
  for (const pid_t child : children) wait_for_child(child);
}

}  // namespace
}  // namespace shardwright::internal

// With numbers as its arguments, it measures just those counts of light workers.
int main(int argc, char** argv) {
  using namespace shardwright::internal;
  raise_open_file_limit();
  std::vector<std::string> words(argv + 1, argv + argc);
  if (!words.empty() && words[0] == "light") {
    const Endpoint coordinator = read_job_file(words.at(1)).value().endpoint;
    const int first = std::stoi(words.at(2));
    const int ranks = std::stoi(words.at(3));
    // Real workers have cores of their own, and do not keep the coordinator from its.
    setpriority(PRIO_PROCESS, 0, 10);
    std::vector<std::jthread> workers;
    for (int rank = first; rank < std::min(first + kWorkersInProcess, ranks); ++rank)
      workers.emplace_back(work, coordinator, rank, ranks);
    return 0;
  }
  if (words.empty()) {
    if (!stop_a_coordinator()) return 1;
    words = {"64", "256", "1024"};
  }
  fmt::print("workers  start ms  idle ms/s  step ms  for each worker ms  status ms  memory MiB\n");
  for (const std::string& workers : words) measure(std::stoi(workers));
}
