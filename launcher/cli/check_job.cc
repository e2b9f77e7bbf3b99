#include "launcher/cli/check_job.h"

#include <fmt/format.h>

#include <cmath>

#include "core/base/error.h"
#include "launcher/cli/heading.h"
#include "launcher/cli/model_job.h"
#include "launcher/cli/optimizer_flags.h"
#include "launcher/cli/stored_flags.h"
#include "launcher/job/tokenizer_check.h"
#include "launcher/os/process.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

void require_fit(const Fit& fit) {
  if (fit.fits) return;
  throw ValueError(fmt::format(
      "the job does not fit in memory: {}. Micro-batches, recompute, or a smaller --global-batch "
      "or --seq need less; `shardwright plan` shows how much.",
      fit.reason));
}

void require_fit(const Plan& plan, const ModelJob& job, const JobFlags& flags) {
  const std::vector<RankCost> costs = costs_of(plan);
  if (flags.memory > 0 || !flags.cluster.empty() || job.options.gpu)
    require_fit(judge_fit(plan, costs, flags));
  if (job.options.device == DeviceKind::kCpu && flags.on_this_host)
    require_fit(judge_fit_on_this_host(costs));
}

// The fewest steps that take so many passes over the data.
int64_t steps_for(double epochs, int64_t samples_per_epoch, int64_t batch) {
  if (samples_per_epoch <= 0) throw ValueError("--epochs needs --data with samples; give --steps");
  // 1.1 epochs of 100 samples are 110 of them, though that product is a little more in binary.
  constexpr double kRounding = 1 - 1e-14;
  const double steps = std::ceil(epochs * static_cast<double>(samples_per_epoch) /
                                 static_cast<double>(batch) * kRounding);
  if (steps > kMaxSteps) {
    throw ValueError(fmt::format("--epochs {} makes {:.3g} steps, and the most is {}", epochs,
                                 steps, kMaxSteps));
  }
  return std::max<int64_t>(static_cast<int64_t>(steps), 1);
}

// Returns `parallel` with dp=-1, so that data parallelism takes up the devices. Any other degree
// that was -1 gets the value that it has in `plan`.
std::string with_open_dp(const std::string& parallel, const Plan& plan) {
  std::map<std::string, std::string> items = items_of(parallel);
  const std::map<std::string, std::string> planned = items_of(plan.parallel());
  items.erase("dp");
  std::string text = items.erase("auto") > 0 ? "auto" : "dp=-1";
  for (const auto& [key, value] : items) {
    if (value != "-1")
      text += fmt::format(",{}={}", key, value);
    else if (planned.contains(key))
      text += fmt::format(",{}={}", key, planned.at(key));
  }
  return text;
}

// Plans the job for another number of devices. It keeps the user's layout if that divides the
// devices and fits their memory, and otherwise searches.
Plan plan_for(int devices, const Plan& first, const ModelJob& job, JobFlags flags) {
  if (devices == first.devices()) return first;
  const auto plan_as = [&](const std::string& parallel) {
    flags.parallel = parallel;
    const ModelJob moved = with_layout(job, flags);
    Plan plan = plan_job(moved);
    require_fit(plan, moved, flags);
    return plan;
  };
  flags.devices = devices;
  const std::string same_layout =
      with_open_dp(job.saved_plan.empty() ? flags.parallel : parallel_flag_of(first), first);
  if (same_layout != "auto" || flags.pipeline_schedule) {
    try {
      return plan_as(same_layout);
    } catch (const Error&) {
      flags.pipeline_schedule.reset();
    }
  }
  return plan_as("auto");
}

}  // namespace

// The quick checks come first, so that a mistake in a flag is reported before planning.
CheckedJob check_job(JobFlags flags, const RunFlags& run, const LaunchEnvironment& environment,
                     const std::function<void()>& poll) {
  take_stored_layout(flags);
  ModelJob job = resolve(flags, kDefaultTrainSteps);
  Plan plan = plan_job(job);
  if (flags.data.empty() && !PlanAccess::get(plan).inputs.empty()) {
    throw ValueError("--data is required. See shardwright train --help.");
  }
  if (std::holds_alternative<data::Tokens>(job.data)) {
    check_tokenizers(*PlanAccess::get(plan).graph, all_data(flags));
    check_templates(*PlanAccess::get(plan).graph, flags.data);
  }
  CheckedData data = check_dataset(PlanAccess::get(plan), job.data, poll);
  if (!data.omissions.empty()) warn(data.omissions);
  if (flags.epochs > 0) {
    // Checking the data needs a plan, but the plan's learning-rate schedule needs the number of
    // steps, which comes from the data. So a decaying schedule is planned twice.
    set_steps(job, steps_for(flags.epochs, data.samples_per_epoch, job.batch));
    if (flags.decay != lr::Schedule::Decay::kNone) plan = plan_job(job);
  }
  check_environment(environment, plan.devices(), job.options.device);
  require_fit(plan, job, flags);

  std::optional<Validation> validation;
  if (!flags.val_data.empty()) {
    if (std::holds_alternative<Tensor>(job.model))
      throw ValueError(
          "--val-data is for a preset or a Hugging Face model; for a graph, use job.evaluate");
    data::Tokens held_out = std::get<data::Tokens>(job.data);
    held_out.paths.assign(flags.val_data.begin(), flags.val_data.end());
    validation.emplace(plan, held_out, run.eval_batches, poll);
  }
  // A saved plan fixes these options, and a plan for other devices must compute the same numbers.
  job.options.fused_attention = plan.options().fused_attention;
  job.options.deterministic = plan.options().deterministic;
  TrainingJob training = {
      .plan = plan,
      .plan_for = [=](int devices) { return plan_for(devices, plan, job, flags); },
      .describe = [job](const Plan& each) { return describe(job, each); },
      .steps = job.steps,
      .batch = job.batch,
      .seq = job.seq,
      .state = initial_state(job, plan)};
  record_flags(flags, run, job, plan, training.state.settings);
  std::string heading = heading_of(job, plan, data.samples_per_epoch);
  return {std::move(training), std::move(data),
          std::holds_alternative<data::Tokens>(job.data) || job.seq > 1 ? "tokens" : "samples",
          std::move(validation), std::move(heading)};
}

}  // namespace shardwright::internal
