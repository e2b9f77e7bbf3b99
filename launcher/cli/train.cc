// `train`: the command's front for the trainer. It checks the job, and prints its progress.
#include <fmt/chrono.h>
#include <fmt/format.h>

#include <csignal>
#include <iostream>

#include "core/base/error.h"
#include "launcher/cli/check_job.h"
#include "launcher/cli/kernel_table.h"
#include "launcher/cli/model_job.h"
#include "launcher/cli/progress.h"
#include "launcher/job/trainer.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

struct AcceptedJob {
  CheckedJob job;
  std::optional<RunState> stored;
};

AcceptedJob accept(const JobFlags& flags, const RunFlags& run, const LaunchEnvironment& environment,
                   const std::function<void()>& poll) {
  CheckedJob job = check_job(flags, run, environment, poll);
  std::optional<RunState> stored = check_resumable(run.settings, job.training);
  if (stored) {
    const DataDifference difference = compare_data(*stored, job.data, poll);
    if (difference.kind != DataDifference::Kind::kNone) refuse_other_data(difference);
  }
  return {std::move(job), std::move(stored)};
}

void train(Trainer& trainer, CheckedJob& job, const RunFlags& flags) {
  std::optional<Progress> progress;
  std::optional<KernelTable> profile;
  int64_t first_step = 0;
  const auto on_new_workers = [&] {
    progress.emplace(job.training.steps, job.unit, !trainer.run().launcher().environment().task);
    if (flags.profile) profile.emplace(data_of(trainer.plan()));
    first_step = trainer.steps_done() + 1;
    if (first_step > 1)
      std::cout << fmt::format("Resuming after step {}\n", trainer.steps_done()) << std::flush;
  };
  const auto on_step = [&](const StepReport& report, const Metrics& metrics) {
    if (profile && report.step > first_step) profile->add(report);
    if (report.updated) progress->show(metrics);
  };
  trainer.train(
      {.last_step = job.training.steps,
       .ends_run = true,
       .validation = job.validation ? &*job.validation : nullptr,
       .eval_every = flags.eval_every,
       .profile = flags.profile,
       .on_step = on_step,
       .on_validation = [&](int64_t step, double loss) { progress->show_validation(step, loss); },
       .on_new_workers = on_new_workers});
  progress.reset();
  if (profile && profile->timed()) {
    std::cout << profile->to_text() << '\n';
    trainer.run().folder().write_profile(profile->to_json());
  }
}

// Whatever goes wrong from here on is the job's failure, and not bad input.
int train_and_end(Trainer& trainer, CheckedJob& job, const RunFlags& flags) {
  try {
    train(trainer, job, flags);
  } catch (const std::exception& error) {
    // If a stop is requested while the workers are starting, the last checkpoint is what the run
    // stops with.
    if (trainer.run().is_training() || trainer.stopped_by().empty() ||
        trainer.last_saved().checkpoint.empty()) {
      trainer.end(RunPhase::kFailed, error.what());
      throw Error(error.what());
    }
  }
  const int64_t step = trainer.last_saved().step;
  const bool done = step == job.training.steps;
  const RunPhase phase = done ? RunPhase::kDone : RunPhase::kStopped;
  trainer.end(phase, done ? "" : trainer.stopped_by());
  std::cout << (done ? "Done."
                     : fmt::format("Stopped by {} after step {}.", trainer.stopped_by(), step))
            << " The checkpoint is " << checkpoint_folder(flags.settings.out, step).string()
            << std::endl;
  return trainer.run().exit_status(phase);
}

// The run's folder when there is no --out. Every task of a scheduler must arrive at the same name.
fs::path default_out(const JobFlags& flags, const LaunchEnvironment& environment) {
  return fmt::format(
      "runs/{}-{}", fs::path(flags.model.empty() ? flags.plan : flags.model).stem().string(),
      environment.task ? environment.task->launch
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
  const LaunchEnvironment environment = find_environment(settings, running_executable());
  if (settings.out.empty()) settings.out = default_out(flags, environment);
  if (environment.task && environment.task->number > 0)
    return follow_run(environment, settings, {});
  flags.on_this_host = environment.is_local();
  flags.has_worker_here = environment.is_local() || environment.task.has_value();
  const bool is_counted = fixes_device_count(flags.parallel) || !flags.plan.empty() ||
                          (!flags.cluster.empty() && environment.is_local());
  if (flags.devices == 0 && !is_counted) flags.devices = environment.size();
  require_free(settings.out, settings.resume);

  // Under a scheduler the job is checked later, since the other tasks can be told of a refusal only
  // once they have joined.
  std::optional<AcceptedJob> accepted;
  if (!environment.task) accepted = accept(flags, run_flags, environment, {});
  const std::vector<int> stop_signals = {SIGINT, SIGTERM, SIGHUP, SIGUSR1};
  // A signal that comes after the run has ended must not change the exit status.
  static const SignalWatch* const late = new SignalWatch(stop_signals, [](int, pid_t) {});
  static_cast<void>(late);
  Trainer trainer(environment, settings, stop_signals, {});
  // Once one task has exited, a scheduler may kill the rest. So an error is printed here, while the
  // trainer still keeps the other tasks waiting.
  return run_and_complain([&] {
    if (!accepted)
      accepted = accept(flags, run_flags, environment, [&] { trainer.run().launcher().poll(); });
    CheckedJob& job = accepted->job;
    trainer.begin(job.training, accepted->stored);
    trainer.use_data(std::move(job.data));
    std::signal(SIGPIPE, SIG_IGN);  // The run outlasts whoever reads its progress.
    for (const std::string& warning : job.training.plan.warnings()) warn(warning);
    for (const SlowPath& path : job.training.plan.slow_paths())
      warn("slow path: " + path.to_string());
    std::cout << fmt::format("{}The run is in {}\n", job.heading, settings.out.string())
              << std::flush;
    return train_and_end(trainer, job, run_flags);
  });
}

}  // namespace shardwright::internal
