#include "launcher/start/launcher.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/io/files.h"
#include "kernels/cache_folder.h"
#include "launcher/start/mpirun.h"
#include "proto/worker.pb.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* kTokenVariable = "SHARDWRIGHT_TOKEN";
constexpr double kDefaultHangSeconds = 300;
// The time for dismissed workers to exit by themselves, and for others to abort their GPUs'
// collectives.
constexpr Seconds kExitGrace(2);
// An elastic job probes the host of a worker that has been silent for this long.
constexpr Seconds kSuspiciousSilence(6);

Seconds hang_timeout(const RunSettings& settings) {
  return Seconds(settings.hang_timeout.value_or(kDefaultHangSeconds));
}

// Kubernetes gets longest, since it places pods and fetches their images one by one.
Seconds start_timeout(const LaunchEnvironment& environment, const RunSettings& settings) {
  const double usual = environment.is_local()                                            ? 120
                       : environment.task && environment.task->scheduler == "Kubernetes" ? 900
                                                                                         : 30;
  return Seconds(settings.start_timeout.value_or(
      settings.hang_timeout ? std::min(usual, *settings.hang_timeout + 5) : usual));
}

// A job on one host has no limit by default, so that it can be suspended, as by Ctrl-Z, for any
// time.
Seconds patience(const LaunchEnvironment& environment, const RunSettings& settings) {
  return environment.is_local() && !settings.hang_timeout ? Seconds(0) : hang_timeout(settings);
}

std::string given_token() {
  std::string token = variable(kTokenVariable).value_or("");
  if (token.empty() || (token.size() >= 16 && token.size() <= 256 &&
                        std::ranges::all_of(token, absl::ascii_isgraph)))
    return token;
  throw ValueError(fmt::format("${} must be 16 to 256 printable ASCII characters, with no space",
                               kTokenVariable));
}

std::string listening_host(const LaunchEnvironment& environment, const RunSettings& settings) {
  if (!settings.address.empty()) return resolve_address(settings.address);
  return environment.is_local() || (environment.task && environment.task->one_host) ? kLoopback
                                                                                    : kEveryAddress;
}

}  // namespace

TaskOptions task_options(const LaunchEnvironment& environment, const RunSettings& settings) {
  return {environment, fs::absolute(settings.out), start_timeout(environment, settings),
          hang_timeout(settings)};
}

Launcher::Launcher(LaunchEnvironment environment, const RunSettings& settings,
                   CoordinatorHooks hooks, std::function<void()> poll)
    : environment_(std::move(environment)),
      hosts_(environment_.hosts),
      settings_(settings),
      poll_(std::move(poll)),
      launch_(environment_.task ? environment_.task->launch : random_name()),
      host_(listening_host(environment_, settings)),
      // The worker group's own error for a silent worker says more than a dropped connection, so
      // the server waits two seconds longer than the group.
      coordinator_server_(
          {.host = host_,
           .port = settings.port,
           .token = given_token(),
           .tls = settings.tls.value_or(!is_loopback(host_)),
           .patience = environment_.is_local() ? Seconds(0) : hang_timeout(settings) + Seconds(2),
           .tasks = environment_.task ? environment_.task->count : 0,
           .is_elastic = settings.min_devices > 0,
           .launch = launch_,
           .hooks = std::move(hooks)}) {}

Launcher::~Launcher() {
  end_workers();
  coordinator_server_.fail("the job has ended");
  coordinator_server_.tasks().dismiss(exit_status_);
}

void Launcher::poll() {
  if (poll_) poll_();
  coordinator_server_.throw_if_failed();
}

void Launcher::wait_for_tasks() {
  if (!environment_.task) return;
  TaskOptions options = task_options(environment_, settings_);
  options.poll = [this] { coordinator_server_.throw_if_failed(); };
  own_task_ = std::async(std::launch::async, [this, options] {
    try {
      serve_task(options);
    } catch (const std::exception& error) {
      coordinator_server_.fail(error.what());
    }
  });
  const auto deadline = Clock::now() + options.start_timeout;
  for (std::vector<int> missing;
       !(missing = coordinator_server_.tasks().wait_for_all(Seconds(0.05))).empty();) {
    poll();
    if (Clock::now() < deadline) continue;
    if (settings_.min_devices > 0 && missing.front() != 0) return;
    throw Error(fmt::format(
        "of the {} tasks of {}, these did not join within {:g} seconds: {:.200}. Every host must "
        "share --out, and reach this one at {}.",
        environment_.task->count, environment_.task->scheduler, options.start_timeout.count(),
        fmt::to_string(fmt::join(missing, ", ")), coordinator_server_.endpoint().address));
  }
}

WorkerGroup& Launcher::start(int ranks, DeviceChoice device, const fs::path& logs,
                             bool deterministic) {
  end_workers();
  device_ = device;
  deterministic_ = deterministic;
  worker_group_ =
      coordinator_server_.new_worker_group({.ranks = ranks,
                                            .start_timeout = start_timeout(environment_, settings_),
                                            .hang_timeout = hang_timeout(settings_),
                                            .poll = [this] {
                                              if (poll_) poll_();
                                              look_for_lost_hosts();
                                            }});
  begin(logs);
  try {
    worker_group_->wait_for_workers();
  } catch (const Fault& fault) {
    // An elastic job goes on to `usable_devices`, which tries the hosts itself.
    if (environment_.hosts.empty() || settings_.min_devices > 0) throw;
    end_workers();
    throw Fault(examine_failed_start(fault.what(), ranks));
  }
  return *worker_group_;
}

void Launcher::begin_in_tasks() {
  const int ranks = worker_group_->ranks();
  const int tasks = coordinator_server_.tasks().count();
  rpc::TaskCommand command;
  rpc::TaskCommand::Begin& begin = *command.mutable_begin();
  begin.set_attempt(worker_group_->options().attempt);
  begin.set_ranks(ranks);
  begin.set_ranks_per_task(ranks_per_task_ > 0 ? ranks_per_task_ : (ranks + tasks - 1) / tasks);
  begin.set_mpi(device_ == DeviceKind::kCpu && ranks > 1);
  begin.set_hang_seconds(hang_timeout(settings_).count());
  begin.set_device_by_default(!device_.is_asked_for);
  begin.set_deterministic(deterministic_);
  if (coordinator_server_.tasks().begin(command)) return;
  coordinator_server_.throw_if_failed();
  throw Fault(fmt::format(
      "only {} of the {} tasks of {} are there, which is too few for {} workers",
      coordinator_server_.tasks().present().size(), tasks, environment_.task->scheduler, ranks));
}

void Launcher::begin(const fs::path& logs) {
  // Workers warn of an unusable kernel cache only in their logs, so the launcher looks at the cache
  // too.
  if (environment_.hosts.empty()) cache_folder();
  if (environment_.task) return begin_in_tasks();

  const int ranks = worker_group_->ranks();
  const int attempt = worker_group_->options().attempt;
  const fs::path& scratch = scratch_.emplace().path();
  if (environment_.is_local()) write_job_file(scratch, job_file());
  const WorkerOptions worker{.job = environment_.is_local() ? scratch : fs::absolute(settings_.out),
                             .launch = launch_,
                             .logs = logs.empty() ? scratch : fs::absolute(logs),
                             .attempt = attempt,
                             .ranks = ranks,
                             .patience = patience(environment_, settings_).count(),
                             .under_mpirun = !environment_.is_local(),
                             .siblings = ranks,
                             .device_by_default = !device_.is_asked_for,
                             .deterministic = deterministic_};
  if (!environment_.is_local()) hosts_in_use_ = place_ranks(hosts_, ranks);
  Arguments command = environment_.is_local() ? Arguments() : mpirun_on(hosts_in_use_, scratch);
  for (std::string& word : worker_command(environment_.program, worker))
    command.push_back(std::move(word));
  SupervisedCommand supervised{
      environment_.program, {command, 1, scratch}, worker.logs / "start.log"};
  // Only a local job drops the scheduler's variables. Within a Slurm allocation, mpirun needs them
  // to reach other hosts.
  if (environment_.is_local()) {
    supervised.without = launcher_variables();
    supervised.is_whole_job_here = true;
    supervised.supervisor.copies = supervised.supervisor.ranks_per_task = ranks;
    if (device_ == DeviceKind::kCpu && ranks > 1) supervised.supervisor.mpi_ranks = ranks;
  }
  supervised.without.emplace_back(kTokenVariable);
  supervised_.emplace(supervised, [worker_group = worker_group_](const std::string& what) {
    worker_group->lose_process(what);
  });
}

std::vector<Host> Launcher::sound_hosts(const std::vector<Host>& hosts,
                                        std::vector<std::string>& problems) {
  const std::vector<std::string> found =
      probe_hosts({environment_.program, hosts}, fs::absolute(settings_.out), [this] { poll(); });
  std::vector<Host> sound;
  for (size_t i = 0; i < hosts.size(); ++i) {
    if (found[i].empty()) {
      sound.push_back(hosts[i]);
    } else {
      problems.push_back(fmt::format("the host {} {}", hosts[i].name, found[i]));
    }
  }
  return sound;
}

// A host that crashes closes no connection. A job that can go on without it need not wait for the
// hang timeout, which is long enough for a worker that is only held up.
void Launcher::look_for_lost_hosts() {
  if (settings_.min_devices == 0 || environment_.hosts.empty() || !worker_group_ ||
      Clock::now() < next_look_)
    return;
  std::set<int> silent;
  for (const WorkerView& view : worker_group_->views()) {
    if (view.silence > kSuspiciousSilence) silent.insert(view.info.rank);
  }
  std::vector<Host> suspects;
  int end = 0;
  for (const Host& host : hosts_in_use_) {
    const auto first = silent.lower_bound(end);
    end += host.slots;
    if (first != silent.end() && *first < end) suspects.push_back(host);
  }
  std::vector<std::string> problems;
  if (!worker_group_->failure()) sound_hosts(suspects, problems);
  for (const std::string& problem : problems) worker_group_->lose_process(problem);
  next_look_ = Clock::now() + (suspects.empty() ? 1s : 10s);
}

std::string Launcher::examine_failed_start(const std::string& why, int ranks) {
  std::vector<std::string> problems;
  const std::vector<Host> sound = sound_hosts(with_slots(hosts_, ranks), problems);
  // Spare slots take the place of those hosts at the next start.
  if (slots_of(sound) >= ranks) hosts_ = sound;
  return problems.empty() ? why : fmt::to_string(fmt::join(problems, "\n"));
}

int Launcher::usable_devices(int wanted) {
  end_workers();
  if (environment_.task) return usable_in_tasks(wanted);
  if (environment_.is_local()) return wanted;
  std::vector<std::string> problems;
  const std::vector<Host> sound = sound_hosts(with_slots(environment_.hosts, wanted), problems);
  for (const std::string& problem : problems) warn(problem);
  has_lost_host_ = std::ranges::any_of(hosts_in_use_, [&](const Host& host) {
    return std::ranges::find(sound, host.name, &Host::name) == sound.end();
  });
  const int usable = std::min(wanted, slots_of(sound));
  // A job that cannot go on with so few may try all the hosts again, and is then told what fails.
  hosts_ = usable >= (settings_.min_devices > 0 ? settings_.min_devices : wanted)
               ? sound
               : environment_.hosts;
  return usable;
}

// A task behind a broken link is still connected for a while, so only an answer shows that it is
// there.
int Launcher::usable_in_tasks(int wanted) {
  Tasks& tasks = coordinator_server_.tasks();
  ranks_per_task_ = (wanted + tasks.count() - 1) / tasks.count();
  tasks.call_roll();
  const auto deadline = Clock::now() + start_timeout(environment_, settings_);
  do {
    poll();
  } while (!tasks.wait_for_answers(Seconds(0.05)) && Clock::now() < deadline);
  has_lost_host_ = tasks.has_lost_one();
  const std::vector<int> present = tasks.present();
  for (int task = 0; task < tasks.count(); ++task) {
    if (!std::ranges::binary_search(present, task))
      warn(fmt::format("task {} of {} has died or cannot be reached", task,
                       environment_.task->scheduler));
  }
  return std::min(wanted, static_cast<int>(present.size()) * ranks_per_task_);
}

void Launcher::end_workers() {
  if (!worker_group_) return;
  const Seconds grace =
      worker_group_->dismiss() || device_ == DeviceKind::kCuda ? kExitGrace : Seconds(0);
  rpc::TaskCommand command;
  command.mutable_end()->set_grace_seconds(grace.count());
  coordinator_server_.tasks().broadcast(command);
  if (supervised_) supervised_->wait_for(grace);
  supervised_.reset();
  scratch_.reset();
  worker_group_.reset();
}

void Launcher::leave_out(const std::string& host) {
  for (std::vector<Host>* hosts : {&environment_.hosts, &hosts_})
    std::erase_if(*hosts, [&](const Host& each) { return each.name == host; });
}

}  // namespace shardwright::internal
