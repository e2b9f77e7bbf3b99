// What a coordinator spends on 32 to 256 workers. They are this program again: light workers, which
// mpirun starts as usual, and which get the real plan and answer every command without computing.
#include <fmt/format.h>
#include <unistd.h>

#include <ctime>
#include <thread>

#include "launcher/host.h"
#include "launcher/process.h"
#include "launcher/rpc/client.h"
#include "launcher/rpc/uplink.h"
#include "launcher/shardwright.h"

namespace shardwright::internal {
namespace {

constexpr int kIdleSeconds = 5;
constexpr int kRepeats = 100;

void work(const std::vector<std::string>& flags) {
  const auto job =
      std::ranges::find_if(flags, [](const auto& flag) { return flag.starts_with("--job="); });
  Uplink uplink(read_job_file(job->substr(job->find('=') + 1)).value().endpoint);
  rpc::Report hello;
  hello.mutable_hello()->set_version(version());
  hello.mutable_hello()->set_rank(std::stoi(variable("OMPI_COMM_WORLD_RANK").value()));
  hello.mutable_hello()->set_host(host_name());
  uplink.send(hello);
  const std::jthread heart([&](const std::stop_token& stop) {
    const Seconds interval =
        heartbeat_interval(std::stoi(variable("OMPI_COMM_WORLD_SIZE").value()));
    rpc::Report beat;
    beat.mutable_heartbeat();
    for (; !stop.stop_requested(); std::this_thread::sleep_for(interval)) uplink.send(beat);
  });
  rpc::Report done;
  done.mutable_done();
  for (auto letter = uplink.receive(); letter && !letter->body.has_exit();
       letter = uplink.receive())
    uplink.send(done);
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
  const TemporaryFolder folder;
  write_atomically(folder.path() / "text", std::string(1000, 'x'));
  const LaunchOptions options{.program = running_executable(),
                              .run = {.out = folder.path() / "run"}};

  std::optional<Job> job;
  const Clock::time_point began = Clock::now();
  const double start = spent_on([&] { job = launch(training, options); });
  const Seconds took = Clock::now() - began;
  const double idle = spent_on([] { sleep(kIdleSeconds); });
  const double steps =
      spent_on([&] { job->fit(data::Tokens{{folder.path() / "text"}}, kRepeats); });
  const Endpoint endpoint = read_job_file(options.run.out).value().endpoint;
  const double statuses = spent_on([&] {
    for (int call = 0; call < kRepeats; ++call) fetch_status(endpoint).value();
  });
  fmt::print("{:7} {:8.1f} {:9.0f} {:10.1f} {:8.1f} {:10.1f} {:11}\n", workers, took.count(), start,
             idle / kIdleSeconds, steps / kRepeats, statuses / kRepeats, resident_bytes() >> 20);
  std::fflush(stdout);
}

}  // namespace
}  // namespace shardwright::internal

int main(int argc, char** argv) {
  using namespace shardwright::internal;
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.empty()) {
    fmt::print("workers  start s  start ms  idle ms/s  step ms  status ms  memory MiB\n");
    for (const int workers : {32, 64, 128, 256}) measure(workers);
  } else if (words[0] == "worker") {
    work(words);
  } else {
    return execv(running_executable().replace_filename("shardwright").c_str(), argv);
  }
}
