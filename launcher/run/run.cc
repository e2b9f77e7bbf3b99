#include "launcher/run/run.h"

#include <thread>

#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;

// A live run is asked for its status, so the file serves only once its launcher has been killed.
constexpr std::chrono::seconds kStatusInterval(10);
constexpr Seconds kLongSilence(6);

RunSettings with_absolute_paths(RunSettings settings) {
  for (std::filesystem::path* path : {&settings.out, &settings.init_from}) {
    if (!path->empty()) *path = std::filesystem::absolute(*path);
  }
  return settings;
}

}  // namespace

int follow_run(const LaunchEnvironment& environment, const RunSettings& settings,
               const std::function<void()>& poll) {
  TaskOptions options = task_options(environment, settings);
  if (poll) options.poll = poll;
  options.rival = [&] { require_free(settings.out, settings.resume); };
  return serve_task(options);
}

Run::Run(const LaunchEnvironment& environment, const RunSettings& settings,
         std::vector<int> stop_signals, std::function<void()> poll)
    : settings_(with_absolute_paths(settings)),
      requests_(std::move(stop_signals)),
      launcher_(environment, settings_, settings.out.empty() ? CoordinatorHooks() : hooks(),
                [this, poll = std::move(poll)] {
                  if (poll) poll();
                  abort_if_asked();
                }) {
  if (settings.out.empty()) return;
  if (settings.metrics_port) {
    metrics_server_.emplace(launcher_.coordinator_server().endpoint(), launcher_.host(),
                            *settings.metrics_port, [this] { return status_json(); });
    status_.set_metrics_url(metrics_server_->url());
  }
  folder_.emplace(settings_.out, settings.resume, launcher_.job_file());
  launcher_.wait_for_tasks();
  launcher_.set_exit_status(kExitBadInput);
}

Run::~Run() { requests_.close({.error = "the job has ended"}); }

CoordinatorHooks Run::hooks() {
  return {
      .status = [this](const auto& workers) { return status_.to_json(workers); },
      .save = [this](bool stop,
                     const auto& cancelled) { return requests_.wait_for_save(stop, cancelled); },
      .signalled = [this](const std::string& what) { requests_.stop(what); }};
}

std::string Run::status_json() { return status_.to_json(launcher_.coordinator_server().views()); }

void Run::abort_if_asked() {
  std::vector<WorkerView> views;
  const auto silent = [&] {
    views = launcher_.coordinator_server().views();
    std::erase_if(views, [](const WorkerView& view) { return view.silence < kLongSilence; });
    return !views.empty();
  };
  if (const auto why = requests_.reason_to_abort(is_training(), silent))
    launcher_.coordinator_server().fail(views.empty() ? *why
                                                      : *why + ": " + describe(views[0].info));
}

void Run::show_plan(const Plan& plan, std::string description, int64_t steps) {
  if (!folder_) return;
  status_.describe_job(std::move(description), steps, *PlanAccess::get(plan).data);
  folder_->begin(plan, status_json(), metrics_server_.has_value());
  launcher_.set_exit_status(kExitFailed);
}

void Run::enter(RunPhase phase, const std::string& why) {
  status_.set_phase(phase, why);
  write_status();
}

void Run::write_status() {
  if (folder_) folder_->write_status(status_json());
  next_status_ = Clock::now() + kStatusInterval;
}

void Run::rewind(int64_t step) {
  if (folder_) folder_->rewind(step);
  status_.rewind(step);
}

void Run::record(const Metrics& metrics) {
  if (!folder_) return;
  status_.set_step(metrics);
  folder_->add_metrics(metrics);
  if (Clock::now() >= next_status_) write_status();
}

void Run::finish(RunPhase phase, const std::string& why, const SaveOutcome& last_saved) {
  enter(phase, why);
  folder_.reset();
  launcher_.set_exit_status(exit_status(phase));
  requests_.close(phase == RunPhase::kFailed      ? SaveOutcome{.error = why}
                  : last_saved.checkpoint.empty() ? SaveOutcome{.error = "the job ended unsaved"}
                                                  : last_saved);
}

int Run::exit_status(RunPhase phase) const {
  if (phase != RunPhase::kStopped) return phase == RunPhase::kDone ? kExitDone : kExitFailed;
  return requests_.is_stopped_for_good() ? settings_.stop_status : kExitStopped;
}

void Run::pause(Seconds time) {
  for (const auto end = Clock::now() + time; Clock::now() < end; std::this_thread::sleep_for(50ms))
    launcher_.poll();
}

}  // namespace shardwright::internal
