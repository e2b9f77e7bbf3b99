#include "launcher/job/trainer.h"

#include <fmt/format.h>

#include <algorithm>

#include "launcher/job/held_parameters.h"
#include "launcher/job/literals.h"
#include "launcher/job/settings.h"
#include "launcher/job/tokenizer_check.h"
#include "launcher/run/resume.h"
#include "models/hf/record.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/series.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr Seconds kLongestPause(30);
// After an interruption, the step and the save have this long to finish before a second one can end
// them.
constexpr Seconds kTimeToFinish(3);

int64_t next_multiple(int64_t step, int64_t every) {
  return every > 0 ? step + std::min(every - step % every, INT64_MAX - step) : INT64_MAX;
}

bool validates_after(int64_t step, const TrainOptions& options) {
  return options.validation != nullptr &&
         (step == options.last_step || next_multiple(step - 1, options.eval_every) == step);
}

std::string provenance_in(const RunState& state) {
  return find_setting<std::string>(state.model, kProvenance).value_or("");
}

}  // namespace

Trainer::Trainer(const LaunchEnvironment& environment, const RunSettings& settings,
                 std::vector<int> stop_signals, std::function<void()> callers_poll, fs::path logs)
    : run_(environment, settings, std::move(stop_signals),
           [this, callers = std::move(callers_poll)] { poll(callers); }),
      saver_(run_),
      logs_(run_.has_folder() ? run_.folder().logs() : std::move(logs)) {}

Trainer::~Trainer() { end_workers(); }

void Trainer::poll(const std::function<void()>& callers) {
  if (!callers || (interruption_ && Clock::now() < interrupted_at_ + kTimeToFinish)) return;
  try {
    callers();
  } catch (...) {
    if (!is_running_ || !run_.has_folder() || interruption_) throw;
    interruption_ = std::current_exception();
    interrupted_at_ = Clock::now();
    run_.requests().stop("an interrupt");
  }
}

void Trainer::begin(TrainingJob job, const std::optional<RunState>& stored) {
  if (stored) {
    saver_.note_checkpoint(stored->step);
    run_.status().rewind(stored->step);
  }
  run_.show_plan(job.plan, job.describe(job.plan), job.steps);
  wanted_devices_ = usable_devices_ = job.plan.devices();
  job_ = std::move(job);
}

RunState Trainer::state() const {
  RunState state = job_->state;
  state.step = step_;
  state.updates = updates_;
  state.samples_seen = step_ * job_->batch;
  return state;
}

std::string Trainer::provenance() const { return provenance_in(job_->state); }

std::optional<std::string> Trainer::failure() {
  if (!coordinator_) return "the workers have stopped";
  if (!coordinator_->settled())
    worker_group_->fail("an earlier call was interrupted, so the workers have stopped");
  return worker_group_->failure();
}

// Workers, and their faults.

void Trainer::start() {
  through_faults([this] { start_workers(); });
}

void Trainer::through_faults(const std::function<void()>& work) {
  while (true) {
    try {
      return work();
    } catch (const Fault& fault) {
      recover(fault);
    }
  }
}

void Trainer::start_workers() {
  const RunSettings& settings = run_.settings();
  const Planned& planned = PlanAccess::get(plan());
  if (run_.has_folder()) sweep_checkpoints(settings.out);
  worker_group_ = &run_.launcher().start(plan().devices(), planned.options.device, logs_,
                                         planned.options.deterministic);
  ++attempts_;
  run_.write_status();
  coordinator_.emplace(*worker_group_, planned.data);
  coordinator_->write_given(*planned.graph);
  saver_.attach(*worker_group_, *coordinator_, planned);

  step_ = updates_ = bad_in_a_row_ = 0;
  const std::optional<RunState> stored =
      run_.has_folder() ? resume_newest(settings.out, *coordinator_, *planned.data) : std::nullopt;
  if (stored) {
    step_ = stored->step;
    updates_ = stored->updates;
    saver_.note_checkpoint(step_);
    note_weights_of(*stored);
    warn_of_rounding(planned, likely_checkpoint(settings.out));
  } else if (!settings.init_from.empty()) {
    require_same_literals(*planned.graph, settings.init_from);
    const auto [folder, first] =
        load_checkpoint(settings.init_from, *coordinator_, *planned.data, /*with_state=*/true);
    warn_of_rounding(planned, folder);
    updates_ = first.updates;
    note_weights_of(first);
  }
  run_.rewind(step_);
  run_.enter(RunPhase::kRunning);
  is_running_ = true;
}

void Trainer::end_workers() {
  is_running_ = workers_have_data_ = false;
  saver_.detach();
  coordinator_.reset();
  worker_group_ = nullptr;
  run_.launcher().end_workers();
}

// Throws the fault again, unless new workers should be tried.
void Trainer::recover(const Fault& fault) {
  const RunSettings& settings = run_.settings();
  // If the workers have never started, another try will not start them either.
  const bool may_restart = attempts_ > 0 && restarts_ < settings.restarts;
  const bool is_elastic = settings.min_devices > 0;
  if (!stopped_by().empty() || (!may_restart && !is_elastic)) throw fault;
  if (may_restart) run_.enter(RunPhase::kRestarting, fault.what());
  end_workers();
  const int usable = is_elastic ? run_.launcher().usable_devices(wanted_devices_) : wanted_devices_;
  // Losing a host uses up no restart, since the number of hosts already bounds how often that can
  // happen.
  const bool has_lost_host = usable < usable_devices_ || run_.launcher().has_lost_host();
  if (!has_lost_host && !may_restart) throw fault;
  if (!may_restart) run_.enter(RunPhase::kRestarting, fault.what());
  warn(has_lost_host
           ? fault.what()
           : fmt::format("{}\nRestart {} of {}.", fault.what(), restarts_ + 1, settings.restarts));
  if (usable != std::exchange(usable_devices_, usable)) plan_again(usable, fault.what());
  if (!has_lost_host) back_off();
}

// Plans again for the largest number of the usable devices that the job can run on.
void Trainer::plan_again(int usable, const std::string& fault) {
  const int fewest = run_.settings().min_devices;
  std::string why_not = fmt::format("--min-devices is {}", fewest);
  for (int devices = usable; devices >= fewest; --devices) {
    try {
      if (devices != plan().devices()) job_->plan = job_->plan_for(devices);
    } catch (const Error& error) {
      why_not = fmt::format("there is no plan for {}: {}", devices, error.what());
      run_.launcher().poll();
      continue;
    }
    warn(fmt::format("{} of the {} devices can be used. Going on with {}", usable, wanted_devices_,
                     job_->describe(plan())));
    return run_.show_plan(plan(), job_->describe(plan()), job_->steps);
  }
  throw Error(fmt::format("{}\nOnly {} of the {} devices remain, and {}", fault, usable,
                          wanted_devices_, why_not));
}

// Uses up a restart. It waits only if no step has been done since the last restart, and longer each
// time.
void Trainer::back_off() {
  ++restarts_;
  run_.pause(pause_);
  pause_ = std::clamp(pause_ * 2, Seconds(1), kLongestPause);
}

// Steps.

void Trainer::use_data(CheckedData data) {
  // A restart must not repeat the steps of the earlier data on this new data.
  if (data_ && compare_data(job_->state, data, {}).kind != DataDifference::Kind::kNone)
    is_repeatable_ = false;
  record_data(data, job_->state);
  data_ = std::move(data);
  workers_have_data_ = is_data_in_provenance_ = false;
}

// An export needs the data's templates and stop tokens, even once the data is gone.
void Trainer::note_training_data() {
  const auto* tokens = std::get_if<DataOptions>(&data_->source);
  if (is_data_in_provenance_ || tokens == nullptr || provenance().empty()) return;
  job_->state.model[kProvenance] =
      hf::after_training(provenance(), describe_prepared(tokens->paths));
  is_data_in_provenance_ = true;
}

void Trainer::train(const TrainOptions& options) {
  const RunSettings& settings = run_.settings();
  if (!is_repeatable_ && (settings.restarts > 0 || settings.min_devices > 0)) {
    if (const SaveOutcome outcome = saver_.save_if_changed(state()); !outcome.error.empty())
      throw Error(outcome.error);
    is_repeatable_ = true;
  }
  through_faults([&] {
    if (!coordinator_) {
      start_workers();
      if (options.on_new_workers) options.on_new_workers();
      if (options.validation != nullptr) options.validation->begin(*coordinator_, plan());
    }
    if (!workers_have_data_) coordinator_->use_data(data_->source);
    workers_have_data_ = true;
    run_steps(options);
    if (options.ends_run) save_before_ending();
  });
}

// A run with nothing to save does one step first, so that it stops with a checkpoint.
bool Trainer::must_stop() { return step_ > 0 && !stopped_by().empty(); }

void Trainer::run_steps(const TrainOptions& options) {
  if (step_ < options.last_step) note_training_data();
  if (step_ == 0 && options.validation != nullptr)
    options.on_validation(0, options.validation->loss(*coordinator_, 0));
  while (step_ < options.last_step && !must_stop()) {
    try {
      run_grant(options);
    } catch (const BadData& error) {
      throw Error(error.what() + save_what_is_sound());
    }
    const bool is_last = step_ == options.last_step && options.ends_run;
    if (!is_last && !must_stop()) save_if_due();
  }
}

void Trainer::run_grant(const TrainOptions& options) {
  std::exception_ptr thrown;
  const auto take = [&](const StepReport& report, std::optional<double> val_loss) {
    const Metrics metrics = record(report, val_loss);
    try {
      if (options.on_step && !thrown) options.on_step(report, metrics);
    } catch (...) {
      thrown = std::current_exception();
    }
  };
  const RunSettings& settings = run_.settings();
  coordinator_->start_steps(
      {.first = step_ + 1,
       .last = std::min({options.last_step, next_multiple(step_, settings.save_every),
                         next_multiple(step_, options.eval_every)}),
       .updates_done = updates_,
       .skip_bad_steps = settings.skip_bad_steps,
       .bad_in_a_row = bad_in_a_row_,
       .profile = options.profile,
       .should_end = [&] {
         return thrown || must_stop() || (saver_.has_news() && saver_.is_due(step_));
       }});
  // The step that ends the grant waits here, if a validation or a refusal is to follow it.
  std::optional<StepReport> last;
  while (std::optional<StepReport> report = coordinator_->next_step()) {
    if ((!report->updated && !may_skip()) || validates_after(report->step, options)) {
      last = std::move(report);
    } else {
      take(*report, std::nullopt);
    }
  }
  if (last && !last->updated && !may_skip()) {
    refuse_bad_step(*last, fmt::format("Its samples are {}. To pass over such steps, go on with "
                                       "--skip-bad-steps 1 or more",
                                       describe_samples(data_->source, last->step)));
  }
  if (last) {
    const double loss = options.validation->loss(*coordinator_, last->step);
    take(*last, loss);
    options.on_validation(step_, loss);
  }
  if (thrown) std::rethrow_exception(thrown);
}

StepReport Trainer::step(const Arrays& feeds, std::optional<double> lr) {
  const Clock::time_point began = Clock::now();
  coordinator_->start_step(
      {.step = step_ + 1, .feeds = &feeds, .lr = lr, .updates_done = updates_});
  StepReport report = coordinator_->finish_step();
  report.took = Clock::now() - began;
  data_.reset();
  job_->state.data.clear();
  is_repeatable_ = false;
  if (!report.updated && !may_skip())
    refuse_bad_step(report, "To pass over such steps, launch with skip_bad_steps=1 or more");
  record(report);
  return report;
}

// A skipped step gets a warning, and no line of metrics.
Metrics Trainer::record(const StepReport& report, std::optional<double> val_loss) {
  step_ = report.step;
  updates_ += report.updated ? 1 : 0;
  bad_in_a_row_ = report.updated ? 0 : bad_in_a_row_ + 1;
  pause_ = {};
  saver_.note_change();
  const Metrics metrics = {
      .step = report.step,
      .loss = report.loss,
      .grad_norm = report.grad_norm,
      .lr = report.lr,
      .step_ms = report.took.count() * 1000,
      .tokens_per_s = static_cast<double>(job_->batch * job_->seq) / report.took.count(),
      .val_loss = val_loss,
      .ended_unix_seconds = report.ended_unix_seconds};
  if (report.updated) {
    run_.record(metrics);
  } else {
    run_.status().pass_over(step_);
    warn(fmt::format("{}, so it is passed over{}", describe_bad_step(report),
                     data_ ? ". Its samples are " + describe_samples(data_->source, step_) : ""));
  }
  return metrics;
}

// The checkpoint that this saves is of the step before the bad one. A caller that catches the error
// goes on with the next step.
void Trainer::refuse_bad_step(const StepReport& report, const std::string& advice) {
  const std::string before =
      bad_in_a_row_ == 0 ? "" : fmt::format(", after {} such in a row", bad_in_a_row_);
  const std::string saved = save_what_is_sound();
  step_ = report.step;
  is_repeatable_ = false;
  throw Error(fmt::format("{}{}. It changed nothing. {}.{}", describe_bad_step(report), before,
                          advice, saved));
}

// Checkpoints.

void Trainer::note_change() {
  saver_.note_change();
  is_repeatable_ = false;
}

void Trainer::note_weights_of(const RunState& stored) {
  if (provenance().empty()) return;
  job_->state.model[kProvenance] = hf::after_loading(provenance(), provenance_in(stored));
  is_data_in_provenance_ = false;
}

void Trainer::load(const fs::path& folder) {
  saver_.finish();
  const auto [checkpoint, stored] =
      load_checkpoint(folder, *coordinator_, *PlanAccess::get(plan()).data, /*with_state=*/true);
  warn_of_rounding(PlanAccess::get(plan()), checkpoint);
  step_ = stored.step;
  updates_ = stored.updates;
  bad_in_a_row_ = 0;
  note_weights_of(stored);
  if (!run_.has_folder()) return;
  std::error_code ignored;
  SaveOutcome outcome;
  if (fs::equivalent(checkpoint, last_saved().checkpoint, ignored)) {
    saver_.note_checkpoint(step_);
  } else {
    // Save at once, or a resume would continue from the checkpoints that have just been abandoned.
    note_change();
    outcome = saver_.save(state(), Succession::kNewLine);
  }
  run_.rewind(step_);
  if (!outcome.error.empty())
    throw Error("the checkpoint is loaded, but the run cannot record that: " + outcome.error);
}

fs::path Trainer::checkpoint() {
  const SaveOutcome outcome = saver_.save(state());
  if (!outcome.error.empty()) throw Error(outcome.error);
  return outcome.checkpoint;
}

void Trainer::save_if_due() {
  if (saver_.is_due(step_)) saver_.save_in_background(state());
}

// Saves the last sound weights, and returns a sentence that says so, for the end of an error
// message.
std::string Trainer::save_what_is_sound() {
  if (!run_.has_folder()) return "";
  const SaveOutcome outcome = saver_.save_if_changed(state(), Succession::kSuspect);
  if (!outcome.error.empty()) return "\nThe steps before could not be saved: " + outcome.error;
  if (outcome.checkpoint.empty()) return "";
  return fmt::format("\nStep {} is saved in {}", outcome.step, outcome.checkpoint);
}

// If the last save fails, it is tried again on the same workers, since new ones would lose the
// unsaved steps.
void Trainer::save_before_ending() {
  const int most = run_.settings().restarts;
  for (SaveOutcome outcome; !(outcome = saver_.save_if_changed(state())).error.empty();
       back_off()) {
    if (restarts_ == most) throw Error(outcome.error);
    warn(fmt::format("{}\nSaving again, as restart {} of {}.", outcome.error, restarts_ + 1, most));
  }
}

void Trainer::end(RunPhase phase, const std::string& why) {
  if (std::exchange(has_ended_, true)) return;
  std::string unsaved;
  try {
    if (run_.has_folder() && is_running_ && !failure()) save_before_ending();
  } catch (const std::exception& error) {
    unsaved = error.what();
  }
  end_workers();
  if (!run_.has_folder()) return;
  sweep_checkpoints(run_.settings().out);
  if (unsaved.empty() || unsaved == why) return run_.finish(phase, why, last_saved());
  const std::string account = fmt::format("{}{}the run's last steps were not saved: {}", why,
                                          why.empty() ? "" : "; ", unsaved);
  run_.finish(RunPhase::kFailed, account, last_saved());
  throw Error(account);
}

}  // namespace shardwright::internal
