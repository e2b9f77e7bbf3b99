#include "launcher/run/run.h"

#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "launcher/run/resume.h"
#include "parallel/planned.h"
#include "parallel/search/search.h"
#include "runtime/checkpoint_series.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A live run is asked for its status, so the file serves only once its launcher has been killed.
constexpr std::chrono::seconds kStatusInterval(10);
constexpr Seconds kLongSilence(6);

// Whether each rank's share of a checkpoint fits beside its arena, within the plan's limit.
bool has_room_for_copy(const Planned& planned) {
  const PlanData& plan = *planned.data;
  const int64_t limit = planned.search ? planned.search->limit : planned.options.memory;
  if (limit == 0 || plan.device != DeviceKind::kCpu) return true;
  for (int rank = 0; rank < plan.ranks(); rank += plan.stage_ranks) {
    int64_t total = 0;
    int64_t largest = 0;  // Replicas divide the work by whole tensors.
    for (const Port& port : plan.stages[rank / plan.stage_ranks].ports) {
      if (port.kind != PortKind::kParameter && port.kind != PortKind::kState) continue;
      const int64_t bytes = element_count(local_shape(port.layout, {})) * size_of(port.dtype);
      total += bytes * block_count(cut_axes(port.layout));
      largest = std::max(largest, bytes);
    }
    if (plan.program_of(rank).arena_bytes + total / plan.stage_ranks + largest > limit)
      return false;
  }
  return true;
}

RunSettings with_absolute_out(RunSettings settings) {
  settings.out = fs::absolute(settings.out);
  return settings;
}

}  // namespace

int follow_run(const Site& site, const RunSettings& settings, const std::function<void()>& poll) {
  TaskOptions options = task_options(site, settings);
  if (poll) options.poll = poll;
  options.rival = [&] { require_free(settings.out, settings.resume); };
  return serve_task(options);
}

Run::Run(const Site& site, const RunSettings& settings, std::vector<int> stop_signals,
         std::function<void()> poll)
    : settings_(with_absolute_out(settings)),
      requests_(std::move(stop_signals)),
      launcher_(site, settings_, hooks(), [this, poll = std::move(poll)] {
        if (poll) poll();
        obey_requests();
      }) {
  if (settings.metrics_port) {
    metrics_server_.emplace(launcher_.hub().endpoint(), launcher_.host(), *settings.metrics_port,
                            [this] { return status_json(); });
    status_.set_metrics_url(metrics_server_->url());
  }
  folder_.emplace(settings_.out, settings.resume, launcher_.job_file());
  launcher_.wait_for_tasks();
  launcher_.set_exit_status(kExitBadInput);
}

Run::~Run() {
  end_workers();
  requests_.close({.error = "the job has ended"});
}

HubHooks Run::hooks() {
  return {
      .status = [this](const auto& workers) { return status_.to_json(workers); },
      .save = [this](bool stop,
                     const auto& cancelled) { return requests_.wait_for_save(stop, cancelled); },
      .signalled = [this](const std::string& what) { requests_.stop(what); }};
}

std::string Run::status_json() { return status_.to_json(launcher_.hub().views()); }

void Run::obey_requests() {
  std::vector<WorkerView> views;
  const auto silent = [&] {
    views = launcher_.hub().views();
    std::erase_if(views, [](const WorkerView& view) { return view.silence < kLongSilence; });
    return !views.empty();
  };
  if (const auto why = requests_.reason_to_abort(is_training(), silent))
    launcher_.hub().fail(views.empty() ? *why : *why + ": " + describe(views[0].info));
}

void Run::begin(RunJob job) {
  const PlanData& plan = *PlanAccess::get(job.plan).data;
  status_.describe_job(job.description, job.steps, plan);
  if (const auto stored = check_resumable(settings_.out, plan, job.state, job.steps)) {
    warn_of_changes(*stored, job.state);
    note_checkpoint(stored->step);
    status_.rewind(stored->step);
  }
  folder_->begin(job.plan, status_json(), metrics_server_.has_value());
  copies_ = has_room_for_copy(PlanAccess::get(job.plan));
  job_ = std::move(job);
  launcher_.set_exit_status(kExitFailed);
}

Coordinator& Run::start_workers() {
  const Planned& planned = PlanAccess::get(job_->plan);
  sweep_checkpoints(settings_.out);
  crew_ = &launcher_.start(planned.data->ranks(), planned.options.device, folder_->logs(),
                           planned.options.deterministic);
  has_started_ = true;
  folder_->write_status(status_json());
  coordinator_.emplace(*crew_, planned.data);
  coordinator_->write_given(*planned.graph);
  const auto step = resume_newest(settings_.out, *coordinator_, *planned.data, job_->state);
  last_saved_ = {};
  if (step) note_checkpoint(*step);
  rewind(step.value_or(0));
  return *coordinator_;
}

void Run::rewind(int64_t step) {
  last_tried_ = step_ = step;
  folder_->rewind(step);
  status_.rewind(step);
}

// A save that is under way is finished first, as far as the workers can.
void Run::end_workers() {
  if (saving_.valid()) {
    while (saving_.wait_for(50ms) == std::future_status::timeout) obey_requests();
    if (const SaveOutcome outcome = saving_.get(); outcome.error.empty()) last_saved_ = outcome;
  }
  coordinator_.reset();
  crew_ = nullptr;
  launcher_.end_workers();
  requests_.put_back();
}

void Run::prepare_restart(const std::string& why) {
  status_.set_phase(RunPhase::kRestarting, why);
  end_workers();
  folder_->write_status(status_json());
}

void Run::finish(RunPhase phase, const std::string& error) {
  end_workers();
  sweep_checkpoints(settings_.out);
  enter(phase, error);
  folder_.reset();
  launcher_.set_exit_status(phase == RunPhase::kDone      ? kExitDone
                            : phase == RunPhase::kStopped ? kExitStopped
                                                          : kExitFailed);
  requests_.close(phase == RunPhase::kFailed       ? SaveOutcome{.error = error}
                  : last_saved_.checkpoint.empty() ? SaveOutcome{.error = "the job ended unsaved"}
                                                   : last_saved_);
}

void Run::enter(RunPhase phase, const std::string& error) {
  status_.set_phase(phase, error);
  folder_->write_status(status_json());
  next_status_ = Clock::now() + kStatusInterval;
}

Metrics Run::record(StepReport report, Seconds took, std::optional<double> val_loss) {
  const Metrics metrics = {
      .step = report.step,
      .loss = report.loss,
      .grad_norm = report.grad_norm,
      .lr = report.lr,
      .step_ms = took.count() * 1000,
      .tokens_per_s = static_cast<double>(job_->batch * job_->seq) / took.count(),
      .val_loss = val_loss};
  step_ = report.step;
  status_.set_step(metrics, std::move(report.ranks));
  folder_->add_metrics(metrics);
  if (Clock::now() >= next_status_) enter(RunPhase::kRunning);
  return metrics;
}

bool Run::saves_after(int64_t step) const {
  const bool due = settings_.save_every > 0 && step % settings_.save_every == 0;
  return step != last_tried_ && (due || requests_.save_wanted());
}

void Run::save_in_background() {
  finish_save();
  start_save(/*in_background=*/true);
  if (!copies_) finish_save();
}

SaveOutcome Run::save(bool again) {
  finish_save();
  if (!again && !last_saved_.checkpoint.empty() && last_saved_.step == step_) return last_saved_;
  start_save(/*in_background=*/false);
  return finish_save();
}

void Run::start_save(bool in_background) {
  RunState state = job_->state;
  state.step = last_tried_ = step_;
  state.samples_seen = step_ * job_->batch;
  const fs::path draft = draft_folder(settings_.out);
  const int64_t taken = requests_.take();
  const bool has_metrics = folder_->flush_metrics();
  coordinator_->start_save(draft, /*copy=*/in_background && copies_);
  saving_ = std::async(std::launch::async, [=, this] {
    SaveOutcome outcome = commit(draft, state, has_metrics);
    if (!outcome.error.empty() && crew_->failure()) return outcome;
    if (!outcome.error.empty() && in_background)
      warn(fmt::format("step {} was not saved, and training goes on: {}", state.step,
                       outcome.error));
    requests_.answer(taken, outcome);
    return outcome;
  });
}

// A run that resumed from a checkpoint whose metrics were never written would have a gap in them.
SaveOutcome Run::commit(const fs::path& draft, const RunState& state, bool has_metrics) {
  try {
    coordinator_->finish_save();
    if (!has_metrics) throw Error("the metrics up to it cannot be written");
    folder_->sync_metrics();
    const fs::path folder = publish_checkpoint(settings_.out, draft, crew_->ranks(), state);
    status_.set_checkpoint(state.step);
    if (settings_.keep_last > 0) prune_checkpoints(settings_.out, folder, settings_.keep_last);
    return {state.step, folder};
  } catch (const std::exception& error) {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
    return {.error = error.what()};
  }
}

SaveOutcome Run::finish_save() {
  if (!saving_.valid()) return {};
  while (saving_.wait_for(50ms) == std::future_status::timeout) crew_->poll();
  SaveOutcome outcome = saving_.get();
  if (outcome.error.empty()) return last_saved_ = outcome;
  crew_->throw_if_failed();
  return outcome;
}

void Run::note_checkpoint(int64_t step) {
  last_saved_ = {step, checkpoint_folder(settings_.out, step)};
  status_.set_checkpoint(step);
}

void Run::pause(Seconds time) {
  for (const auto end = Clock::now() + time; Clock::now() < end; std::this_thread::sleep_for(50ms))
    poll();
}

}  // namespace shardwright::internal
