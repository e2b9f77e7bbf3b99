// `verify`, which runs every rank in this process.
#include "runtime/verify/verify.h"

#include <fmt/format.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "core/base/error.h"
#include "launcher/cli/model_job.h"
#include "parallel/planned.h"
#include "runtime/data/data_source.h"

namespace shardwright::internal {
namespace {

using Json = nlohmann::ordered_json;

// The first batch of the data. With none, floats are normal, ids in range, and other integers 0
// or 1.
Arrays sample_feeds(const Plan& plan, const ModelJob& job, bool has_data) {
  const Planned& planned = PlanAccess::get(plan);
  if (has_data) return read_feeds(planned, check_dataset(planned, job.data).source, 1);
  std::mt19937_64 random(job.seed);
  std::normal_distribution<double> normal;
  Arrays feeds;
  for (const auto& [name, type] : planned.inputs) {
    std::optional<int64_t> count;
    for (const IdRange& range : planned.id_ranges) {
      if (range.input == name) count = std::min(count.value_or(range.count), range.count);
    }
    Array& feed = feeds[name] = Array(type.dtype, type.shape);
    for (int64_t i = 0; i < feed.size(); ++i) {
      feed.set(i, is_float(type.dtype)
                      ? normal(random)
                      : static_cast<double>(random() % std::max<int64_t>(count.value_or(2), 1)));
    }
  }
  return feeds;
}

// `verify` holds the ranks of the job and a one-device copy of it, all in this process.
void require_room_to_verify(const Plan& plan, ModelJob job) {
  std::vector<RankCost> costs = costs_of(plan);
  job.options.parallel.clear();
  job.saved_plan.clear();
  job.options.mode = Mode::kStandAlone;
  job.options.num_micro_batches = 1;
  costs.push_back(costs_of(plan_job(job))[0]);
  if (const Fit fit = judge_fit_on_this_host(costs); !fit.fits) {
    throw ValueError(fmt::format(
        "this job is too large to verify here: {}. Try a smaller --global-batch, --seq or model.",
        fit.reason));
  }
}

}  // namespace

int verify_command(JobFlags flags, bool json) {
  // A saved plan, or one searched for a cluster, is made as for its own devices and then moved
  // here.
  if (flags.plan.empty() && flags.cluster.empty()) {
    flags.device = DeviceKind::kCpu;
    flags.precision = Precision::kFp64;
  }
  ModelJob job = resolve(flags, kDefaultVerifySteps);
  Plan plan = plan_job(job);
  if (job.options.device != DeviceKind::kCpu || job.options.precision != Precision::kFp64) {
    const Planned& planned = PlanAccess::get(plan);
    job.options = planned.options;
    job.options.device = DeviceKind::kCpu;
    job.options.precision = Precision::kFp64;
    plan = fulfil({.options = job.options,
                   .parallel = plan.parallel(),
                   .graph = planned.graph,
                   .outputs = planned.outputs});
  }
  require_room_to_verify(plan, job);
  const Verification result =
      verify(plan, sample_feeds(plan, job, !flags.data.empty()), static_cast<int>(job.steps));

  if (json) {
    const Json answer = {
        {"ok", result.ok},       {"error", result.error}, {"tolerance", result.tolerance},
        {"worst", result.worst}, {"steps", job.steps},    {"parallel", plan.parallel()}};
    std::cout << answer.dump(2) << '\n';
  } else {
    std::cout << fmt::format(
        "{}\n{} one device over {} step(s): the largest relative difference is {:.2g}{}, and the "
        "tolerance {:g}.\n",
        describe(job, plan), result.ok ? "It matches" : "It DIFFERS from", job.steps, result.error,
        result.worst.empty() ? "" : " (" + result.worst + ")", result.tolerance);
  }
  return result.ok ? kExitDone : kExitFailed;
}

}  // namespace shardwright::internal
