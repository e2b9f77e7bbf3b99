// `train`: every check that can refuse the job, and then the job.
#include <fmt/chrono.h>
#include <fmt/format.h>

#include <chrono>
#include <csignal>
#include <iostream>

#include "core/error.h"
#include "launcher/command/check_job.h"
#include "launcher/command/kernel_table.h"
#include "launcher/command/model_job.h"
#include "launcher/command/progress.h"
#include "launcher/job/validation.h"
#include "launcher/run/resume.h"
#include "launcher/run/run.h"
#include "launcher/tokenizer_check.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

// Behind a step this short, the next is queued at once, so that the workers never wait for the
// coordinator. A longer one would gain nothing, and would be slower to stop.
constexpr std::chrono::milliseconds kShortStep(500);
constexpr Seconds kLongestPause(30);

class Training {
 public:
  Training(Run& run, CheckedJob& job, const RunFlags& flags) : run_(run), job_(job), flags_(flags) {
    if (flags.profile) profile_.emplace(data_of(job.run.plan));
  }

  // Whatever goes wrong from here on is the job's failure, and not bad input.
  int execute() {
    try {
      train_through_faults();
      if (profile_ && profile_->timed()) {
        std::cout << profile_->to_text() << '\n';
        run_.folder().write_profile(profile_->to_json());
      }
    } catch (const std::exception& error) {
      // A request to stop that finds the workers starting has the last checkpoint for its answer.
      if (run_.is_training() || run_.stopped_by().empty() ||
          run_.last_checkpoint().checkpoint.empty()) {
        run_.finish(RunPhase::kFailed, error.what());
        throw Error(error.what());
      }
    }
    const int64_t step = run_.last_checkpoint().step;
    const bool done = step == job_.run.steps;
    run_.finish(done ? RunPhase::kDone : RunPhase::kStopped);
    std::cout << (done ? "Done."
                       : fmt::format("Stopped by {} after step {}.", run_.stopped_by(), step))
              << " The checkpoint is " << checkpoint_folder(flags_.settings.out, step).string()
              << std::endl;
    return done ? kExitDone : kExitStopped;
  }

 private:
  void train_through_faults() {
    while (true) {
      try {
        return train();
      } catch (const Fault& fault) {
        // Workers that have never started will not at another try.
        if (!run_.has_started() || !run_.stopped_by().empty() ||
            restarts_ == flags_.settings.restarts)
          throw;
        warn(fmt::format("{}\nRestart {} of {}.", fault.what(), restarts_ + 1,
                         flags_.settings.restarts));
        run_.prepare_restart(fault.what());
        back_off();
      }
    }
  }

  // Spends a restart. It waits only if no step has been done since the last, and longer each time.
  void back_off() {
    ++restarts_;
    run_.pause(pause_);
    pause_ = std::clamp(pause_ * 2, Seconds(1), kLongestPause);
  }

  void train() {
    Coordinator& coordinator = run_.start_workers();
    coordinator.use_data(job_.source);
    if (run_.step() > 0)
      std::cout << fmt::format("Resuming after step {}\n", run_.step()) << std::flush;
    if (job_.validation) job_.validation->begin(coordinator);
    run_.begin_training();
    run_steps(coordinator);
    // New workers would lose the steps that these hold, so it is the save that is tried again.
    for (SaveOutcome outcome; !(outcome = run_.save(/*again=*/false)).error.empty(); back_off()) {
      if (restarts_ == flags_.settings.restarts) throw Error(outcome.error);
      warn(fmt::format("{}\nSaving again, as restart {} of {}.", outcome.error, restarts_ + 1,
                       flags_.settings.restarts));
    }
  }

  bool validates_after(int64_t step) const {
    return job_.validation && (step == 0 || step == job_.run.steps ||
                               (flags_.eval_every > 0 && step % flags_.eval_every == 0));
  }

  std::optional<double> validate(Coordinator& coordinator, int64_t step) const {
    if (!job_.validation || !validates_after(step)) return std::nullopt;
    return job_.validation->loss(coordinator, step);
  }

  // Until the last step, or a request to stop.
  void run_steps(Coordinator& coordinator) {
    Progress progress(job_.run.steps, job_.unit, !run_.site().task);
    const int64_t first = run_.step() + 1;
    const auto goes_past = [&](int64_t step) {
      return step < job_.run.steps && (step == 0 || run_.stopped_by().empty());
    };
    int64_t started = run_.step();
    const auto start_next = [&] {
      ++started;
      coordinator.start_step({.step = started, .profile = profile_ && started > first});
    };
    if (started == 0) progress.show_validation(0, validate(coordinator, 0));
    if (goes_past(started)) start_next();
    for (Clock::time_point last_end = Clock::now(); run_.step() < started;) {
      StepReport report = coordinator.finish_step();
      require_finite(report);
      const Clock::duration took = Clock::now() - last_end;
      const std::optional<double> val_loss = validate(coordinator, report.step);
      last_end = val_loss ? Clock::now() : last_end + took;
      pause_ = {};
      if (profile_ && report.step > first) profile_->add(report);
      progress.show(run_.record(std::move(report), took, val_loss));
      progress.show_validation(run_.step(), val_loss);

      if (started == run_.step() && goes_past(started)) {
        if (run_.saves_after(started)) run_.save_in_background();
        start_next();
      }
      if (started == run_.step() + 1 && took < kShortStep && goes_past(started) &&
          !run_.saves_after(started) && !validates_after(started))
        start_next();
    }
  }

  Run& run_;
  CheckedJob& job_;
  const RunFlags& flags_;
  int restarts_ = 0;
  Seconds pause_ = {};
  std::optional<KernelTable> profile_;
};

// Every task must choose the same.
fs::path default_out(const JobFlags& flags, const Site& site) {
  return fmt::format(
      "runs/{}-{}", fs::path(flags.model.empty() ? flags.plan : flags.model).stem().string(),
      site.task ? site.task->launch
                : fmt::format("{:%Y%m%d-%H%M%S}", fmt::localtime(std::time(nullptr))));
}

}  // namespace

int train_command(JobFlags flags, RunFlags run_flags) {
  if (run_flags.profile && flags.steps == 1) {
    throw ValueError("--profile times the steps after the first, so it needs --steps of 2 or more");
  }
  if (run_flags.eval_every > 0 && flags.val_data.empty())
    throw ValueError("--eval-every needs --val-data");
  RunSettings& settings = run_flags.settings;
  if (settings.resume && settings.out.empty()) throw ValueError("--resume needs the run's --out");
  const Site site = find_site(settings, running_executable());
  if (settings.out.empty()) settings.out = default_out(flags, site);
  if (site.task && site.task->number > 0) return follow_run(site, settings, {});
  flags.on_this_host = site.is_local();
  flags.has_worker_here = site.is_local() || site.task.has_value();
  const bool is_counted = fixes_device_count(flags.parallel) || !flags.plan.empty() ||
                          (!flags.cluster.empty() && site.is_local());
  if (flags.devices == 0 && !is_counted) flags.devices = site.size();
  require_free(settings.out, settings.resume);

  // The other tasks are waiting, and can be told of a refusal only once they have joined.
  std::optional<CheckedJob> job;
  if (!site.task) {
    job = check_job(flags, run_flags, site, {});
    check_resumable(settings.out, data_of(job->run.plan), job->run.state, job->run.steps);
  }
  const std::vector<int> stop_signals = {SIGINT, SIGTERM, SIGHUP, SIGUSR1};
  // A signal that comes after the run has ended must not change the exit status.
  static const SignalWatch* const late = new SignalWatch(stop_signals, [](int, pid_t) {});
  static_cast<void>(late);
  Run run(site, settings, stop_signals, {});
  // Once one task has exited, a scheduler may kill the rest. So an error is printed while they
  // wait.
  return run_and_complain([&] {
    if (!job) job = check_job(flags, run_flags, site, [&] { run.poll(); });
    run.begin(job->run);
    std::signal(SIGPIPE, SIG_IGN);  // The run outlasts whoever reads its progress.
    for (const std::string& warning : job->run.plan.warnings()) warn(warning);
    std::cout << fmt::format("Training {}\nThe run is in {}\n", job->run.description,
                             settings.out.string())
              << std::flush;
    return Training(run, *job, run_flags).execute();
  });
}

}  // namespace shardwright::internal
