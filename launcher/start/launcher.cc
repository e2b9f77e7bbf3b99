#include "launcher/start/launcher.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/files.h"
#include "launcher/start/mpirun.h"
#include "proto/worker.pb.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTokenVariable = "SHARDWRIGHT_TOKEN";
constexpr double kDefaultHangSeconds = 300;
// For dismissed workers to exit by themselves, and for others to abort what their GPUs are in.
constexpr Seconds kExitGrace(2);

Seconds hang_timeout(const RunSettings& settings) {
  return Seconds(settings.hang_timeout.value_or(kDefaultHangSeconds));
}

// Pods are placed, and their images fetched, one by one.
Seconds start_timeout(const Site& site, const RunSettings& settings) {
  const double usual = site.is_local()                                     ? 120
                       : site.task && site.task->scheduler == "Kubernetes" ? 900
                                                                           : 30;
  return Seconds(settings.start_timeout.value_or(
      settings.hang_timeout ? std::min(usual, *settings.hang_timeout + 5) : usual));
}

// So that a job on one host can be suspended, as by Ctrl-Z, for any time.
Seconds patience(const Site& site, const RunSettings& settings) {
  return site.is_local() && !settings.hang_timeout ? Seconds(0) : hang_timeout(settings);
}

std::string given_token() {
  std::string token = variable(kTokenVariable).value_or("");
  if (token.empty() || (token.size() >= 16 && token.size() <= 256 &&
                        std::ranges::all_of(token, absl::ascii_isgraph)))
    return token;
  throw ValueError(fmt::format("${} must be 16 to 256 printable ASCII characters, with no space",
                               kTokenVariable));
}

std::string listening_host(const Site& site, const RunSettings& settings) {
  if (!settings.address.empty()) return resolve_address(settings.address);
  return site.is_local() || (site.task && site.task->one_host) ? kLoopback : kEveryAddress;
}

}  // namespace

TaskOptions task_options(const Site& site, const RunSettings& settings) {
  return {site, fs::absolute(settings.out), start_timeout(site, settings), hang_timeout(settings)};
}

Launcher::Launcher(Site site, const RunSettings& settings, HubHooks hooks,
                   std::function<void()> poll)
    : site_(std::move(site)),
      settings_(settings),
      poll_(std::move(poll)),
      launch_(site_.task ? site_.task->launch : random_name()),
      host_(listening_host(site_, settings)),
      // The crew's own verdict on a silent worker says more, so it is given time to come first.
      hub_({.host = host_,
            .port = settings.port,
            .token = given_token(),
            .tls = settings.tls,
            .patience = site_.is_local() ? Seconds(0) : hang_timeout(settings) + Seconds(2),
            .tasks = site_.task ? site_.task->count : 0,
            .launch = launch_,
            .hooks = std::move(hooks)}) {}

Launcher::~Launcher() {
  end_workers();
  hub_.fail("the job has ended");
  hub_.tasks().dismiss(exit_status_);
}

void Launcher::poll() {
  if (poll_) poll_();
  hub_.throw_if_failed();
}

void Launcher::wait_for_tasks() {
  if (!site_.task) return;
  TaskOptions options = task_options(site_, settings_);
  options.poll = [this] { hub_.throw_if_failed(); };
  own_task_ = std::async(std::launch::async, [this, options] {
    try {
      serve_task(options);
    } catch (const std::exception& error) {
      hub_.fail(error.what());
    }
  });
  const auto deadline = Clock::now() + options.start_timeout;
  for (std::vector<int> missing; !(missing = hub_.tasks().wait_for_all(Seconds(0.05))).empty();) {
    poll();
    if (Clock::now() < deadline) continue;
    throw Error(fmt::format(
        "of the {} tasks of {}, these did not join within {:g} seconds: {:.200}. Every host must "
        "share --out, and reach this one at {}.",
        site_.task->count, site_.task->scheduler, options.start_timeout.count(),
        fmt::to_string(fmt::join(missing, ", ")), hub_.endpoint().address));
  }
}

Crew& Launcher::start(int ranks, DeviceChoice device, const fs::path& logs, bool deterministic) {
  end_workers();
  device_ = device;
  deterministic_ = deterministic;
  crew_ = hub_.new_crew({.ranks = ranks,
                         .start_timeout = start_timeout(site_, settings_),
                         .hang_timeout = hang_timeout(settings_),
                         .poll = poll_});
  begin(logs);
  try {
    crew_->wait_for_workers();
  } catch (const Fault& fault) {
    if (site_.hosts.empty()) throw;
    end_workers();
    throw Fault(examine_failed_start(fault.what(), ranks));
  }
  return *crew_;
}

void Launcher::begin(const fs::path& logs) {
  const int ranks = crew_->ranks();
  const int attempt = crew_->options().attempt;
  const bool mpi = device_ == DeviceKind::kCpu && ranks > 1;
  if (site_.task) {
    rpc::TaskCommand command;
    command.mutable_begin()->set_attempt(attempt);
    command.mutable_begin()->set_ranks(ranks);
    command.mutable_begin()->set_mpi(mpi);
    command.mutable_begin()->set_hang_seconds(hang_timeout(settings_).count());
    command.mutable_begin()->set_device_by_default(!device_.is_asked_for);
    command.mutable_begin()->set_deterministic(deterministic_);
    return hub_.tasks().broadcast(command);
  }

  const fs::path& scratch = scratch_.emplace().path();
  if (site_.is_local()) write_job_file(scratch, job_file());
  const WorkerOptions worker{.job = site_.is_local() ? scratch : fs::absolute(settings_.out),
                             .launch = launch_,
                             .logs = logs.empty() ? scratch : fs::absolute(logs),
                             .attempt = attempt,
                             .ranks = ranks,
                             .patience = patience(site_, settings_).count(),
                             .under_mpirun = mpi || !site_.is_local(),
                             .siblings = ranks,
                             .device_by_default = !device_.is_asked_for,
                             .deterministic = deterministic_};
  Arguments command = !site_.is_local() ? mpirun_on(place_ranks(site_.hosts, ranks), scratch)
                      : mpi             ? mpirun_here(ranks, scratch)
                                        : Arguments();
  for (std::string& word : worker_command(site_.program, worker))
    command.push_back(std::move(word));
  // Within an allocation, mpirun reaches other hosts through Slurm, and needs its variables.
  KeptCommand kept{site_.program,
                   {command, worker.under_mpirun ? 1 : ranks, scratch},
                   worker.logs / "start.log",
                   site_.is_local() ? launcher_variables() : Arguments()};
  kept.without.emplace_back(kTokenVariable);
  kept_.emplace(kept, [crew = crew_](const std::string& what) { crew->lose_process(what); });
}

std::string Launcher::examine_failed_start(const std::string& why, int ranks) {
  const std::vector<std::string> problems =
      probe_hosts(site_, fs::absolute(settings_.out), [this] { poll(); });
  std::vector<std::string> lines;
  std::vector<Host> sound;
  int slots = 0;
  for (size_t i = 0; i < problems.size(); ++i) {
    if (problems[i].empty()) {
      slots += sound.emplace_back(site_.hosts[i]).slots;
    } else {
      lines.push_back(fmt::format("the host {} {}", site_.hosts[i].name, problems[i]));
    }
  }
  // Spare slots take the place of those hosts at the next start.
  if (slots >= ranks) site_.hosts = sound;
  return lines.empty() ? why : fmt::to_string(fmt::join(lines, "\n"));
}

void Launcher::end_workers() {
  if (!crew_) return;
  const Seconds grace = crew_->dismiss() || device_ == DeviceKind::kCuda ? kExitGrace : Seconds(0);
  rpc::TaskCommand command;
  command.mutable_end()->set_grace_seconds(grace.count());
  hub_.tasks().broadcast(command);
  if (kept_) kept_->wait_for(grace);
  kept_.reset();
  scratch_.reset();
  crew_.reset();
}

void Launcher::leave_out(const std::string& host) {
  std::erase_if(site_.hosts, [&](const Host& each) { return each.name == host; });
}

}  // namespace shardwright::internal
