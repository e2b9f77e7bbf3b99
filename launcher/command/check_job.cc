#include "launcher/command/check_job.h"

#include <fmt/format.h>

#include "core/error.h"
#include "launcher/command/model_job.h"
#include "launcher/run/resume.h"
#include "launcher/tokenizer_check.h"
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

}  // namespace

// The quick checks come first.
CheckedJob check_job(const JobFlags& flags, const RunFlags& run, const Site& site,
                     const std::function<void()>& poll) {
  const ModelJob job = resolve(flags, kDefaultTrainSteps);
  const Plan plan = plan_job(job);
  if (flags.data.empty() && !PlanAccess::get(plan).inputs.empty()) {
    throw ValueError("--data is required. See shardwright train --help.");
  }
  if (std::holds_alternative<data::Tokens>(job.data))
    check_tokenizers(*PlanAccess::get(plan).graph, all_data(flags));
  CheckedData data = check_dataset(PlanAccess::get(plan), job.data, poll);
  check_site(site, plan.devices(), job.options.device);
  const std::vector<RankCost> costs = costs_of(plan);
  if (flags.memory > 0 || !flags.cluster.empty() || job.options.gpu)
    require_fit(judge_fit(plan, costs, flags));
  if (job.options.device == DeviceKind::kCpu && site.is_local())
    require_fit(judge_fit_on_this_host(costs));

  std::optional<Validation> validation;
  if (!flags.val_data.empty()) {
    if (std::holds_alternative<Tensor>(job.model))
      throw ValueError(
          "--val-data is for a preset or a Hugging Face model; for a graph, use job.evaluate");
    validation.emplace(plan, flags.val_data, run.eval_batches, poll);
  }
  RunState state = initial_state(job, plan, data.hash);
  if (const uint64_t hash = hash_floats(data.source); hash != 0)
    state.settings[kFloatHashSetting] = fmt::format("{:016x}", hash);
  return {{plan, describe(job, plan), job.steps, job.batch, job.seq, state},
          std::move(data.source),
          std::holds_alternative<data::Tokens>(job.data) || job.seq > 1 ? "tokens" : "samples",
          std::move(validation)};
}

}  // namespace shardwright::internal
