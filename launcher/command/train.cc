// `train`: every check that can refuse the job, and then the job.
#include <fmt/chrono.h>
#include <fmt/format.h>

#include <chrono>
#include <csignal>
#include <iostream>

#include "core/error.h"
#include "launcher/command/kernel_table.h"
#include "launcher/command/model_job.h"
#include "launcher/command/progress.h"
#include "launcher/command/run_folder.h"
#include "launcher/command/run_status.h"
#include "launcher/command/stop_signals.h"
#include "launcher/local_workers.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

// Behind a step this short, the next is queued at once, so that the workers never wait for the
// coordinator. A longer one would gain nothing, and would be slower to stop.
constexpr std::chrono::milliseconds kShortStep(500);
// A live run is asked for its status, so the file serves only once its launcher has been killed.
constexpr std::chrono::seconds kStatusInterval(10);

// A job that nothing in its input stands against.
struct CheckedJob {
  ModelJob job;
  std::string description;
  Plan plan;
  std::vector<RankCost> costs;
  LocalLaunch launch;
  CheckedData data;
};

void require_fit(const Fit& fit) {
  if (fit.fits) return;
  throw ValueError(fmt::format(
      "the job does not fit in memory: {}. Micro-batches, recompute, or a smaller --global-batch "
      "or --seq need less; `shardwright plan` shows how much.",
      fit.reason));
}

// The quick checks come first.
CheckedJob check_job(const JobFlags& flags, const fs::path& out) {
  const ModelJob job = resolve(flags, kDefaultTrainSteps);
  require_no_run(out);
  const Plan plan = plan_job(job);
  if (flags.data.empty() && !PlanAccess::get(plan).inputs.empty()) {
    throw ValueError("--data is required. See shardwright train --help.");
  }
  CheckedData data = check_dataset(PlanAccess::get(plan), job.data);
  const LocalLaunch launch = prepare_local_launch(data_of(plan), running_executable());
  const std::vector<RankCost> costs = costs_of(plan);
  if (flags.memory > 0) require_fit(judge_fit(costs, job.options.device, flags.memory));
  if (job.options.device == DeviceKind::kCpu) require_fit(judge_fit(costs, DeviceKind::kCpu, 0));
  return {job, describe(flags.model, job), plan, costs, launch, std::move(data)};
}

class Run {
 public:
  // Takes the port, and then the folder. Neither leaves anything behind if it is refused.
  Run(const CheckedJob& checked, const RunFlags& flags)
      : checked_(checked),
        job_(checked.job),
        out_(flags.out),
        status_(checked.description, job_.steps, checked.costs),
        hub_({checked.plan.devices(), flags.port, [this] { return status_.to_json(); }}),
        signals_([this](const std::string& why) { hub_.fail(why); }),
        folder_(out_, hub_.endpoint(), checked.plan, status_.to_json()) {
    if (flags.profile) profile_.emplace(data_of(checked.plan));
  }

  // Whatever goes wrong from here on is the job's failure, and not bad input.
  int execute() {
    try {
      const int64_t step = train();
      if (profile_ && profile_->timed()) {
        std::cout << profile_->to_text() << '\n';
        folder_.write_profile(profile_->to_json());
      }
      const std::string checkpoint = checkpoint_folder(out_, step);
      if (step == job_.steps) {
        enter(RunPhase::kDone);
        std::cout << fmt::format("Done. The checkpoint is {}\n", checkpoint);
        return kExitDone;
      }
      enter(RunPhase::kStopped);
      std::cout << fmt::format("Stopped by {} after step {}. The checkpoint is {}\n",
                               signals_.received(), step, checkpoint);
      return kExitStopped;
    } catch (const std::exception& error) {
      record_failure(error.what());
      throw Error(error.what());
    }
  }

 private:
  // Returns the step that it saved, when the workers have gone.
  int64_t train() {
    const LocalWorkers workers(hub_, checked_.launch, folder_.logs());
    status_.set_workers(hub_.wait_for_workers());
    enter(RunPhase::kStarting);
    Coordinator coordinator(hub_, PlanAccess::get(checked_.plan).data,
                            threads_per_worker(hub_.ranks()));
    coordinator.write_given(*PlanAccess::get(checked_.plan).graph);
    coordinator.use_data(checked_.data.source);
    signals_.begin_training();
    enter(RunPhase::kRunning);

    RunState state = initial_state(job_, checked_.data.hash);
    state.step = run_steps(coordinator);
    state.samples_seen = state.step * job_.batch;
    const fs::path checkpoint = checkpoint_folder(out_, state.step);
    coordinator.save(checkpoint);
    commit_checkpoint(checkpoint, hub_.ranks(), state);
    return state.step;
  }

  // Until the last step, or a signal. Returns the last that was done.
  int64_t run_steps(Coordinator& coordinator) {
    Progress progress(job_.steps, std::holds_alternative<data::Tokens>(job_.data) || job_.seq > 1
                                      ? "tokens"
                                      : "samples");
    Clock::time_point last_end = Clock::now();
    int64_t started = 1;
    coordinator.start_step(started);
    for (int64_t step = 1; step <= started; ++step) {
      StepReport report = coordinator.finish_step();
      require_finite(report);
      const Clock::duration took = Clock::now() - last_end;
      last_end += took;
      const int64_t horizon = std::min(job_.steps, step + (took < kShortStep ? 2 : 1));
      while (started < horizon && signals_.received().empty())
        coordinator.start_step({.step = ++started, .profile = profile_.has_value()});
      if (profile_ && step > 1) profile_->add(report);
      progress.show(record(std::move(report), took));
    }
    return started;
  }

  Metrics record(StepReport report, std::chrono::duration<double> took) {
    const auto tokens = static_cast<double>(job_.batch * job_.seq);
    const Metrics metrics = {.step = report.step,
                             .loss = report.loss,
                             .grad_norm = report.grad_norm,
                             .lr = report.lr,
                             .step_ms = took.count() * 1000,
                             .tokens_per_s = tokens / took.count()};
    status_.set_step(metrics, std::move(report.ranks));
    folder_.add_metrics(to_json(metrics));
    if (Clock::now() >= next_status_) {
      folder_.write_status(status_.to_json());
      next_status_ = Clock::now() + kStatusInterval;
    }
    return metrics;
  }

  void enter(RunPhase phase, const std::string& error = "") {
    status_.set_phase(phase, error);
    folder_.write_status(status_.to_json());
  }

  void record_failure(const std::string& why) {
    try {
      enter(RunPhase::kFailed, why);
    } catch (const Error& error) {  // A full disk, say, which must not hide the first cause.
      std::cerr << "shardwright: warning: " << error.what() << '\n';
    }
  }

  const CheckedJob& checked_;
  const ModelJob& job_;
  fs::path out_;
  RunStatus status_;
  Hub hub_;
  StopSignals signals_;
  RunFolder folder_;
  Clock::time_point next_status_;
  std::optional<KernelTable> profile_;
};

}  // namespace

int train_command(const JobFlags& flags, RunFlags run_flags) {
  if (run_flags.profile && flags.steps == 1) {
    throw ValueError("--profile times the steps after the first, so it needs --steps of 2 or more");
  }
  std::string& out = run_flags.out;
  if (out.empty()) {
    out = fmt::format("runs/{}-{:%Y%m%d-%H%M%S}", fs::path(flags.model).stem().string(),
                      fmt::localtime(std::time(nullptr)));
  }
  const CheckedJob checked = check_job(flags, out);
  Run run(checked, run_flags);
  std::signal(SIGPIPE, SIG_IGN);  // The run outlasts whoever reads its progress.
  for (const std::string& warning : checked.plan.warnings()) {
    std::cerr << "shardwright: warning: " << warning << '\n';
  }
  std::cout << fmt::format("Training {}\nThe run is in {}\n", checked.description, out)
            << std::flush;
  return run.execute();
}

}  // namespace shardwright::internal
