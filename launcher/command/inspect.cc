// `plan` and `verify`, which start no worker.
#include <fmt/format.h>

#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "core/error.h"
#include "launcher/command/kernel_table.h"
#include "launcher/command/model_job.h"
#include "launcher/command/units.h"
#include "parallel/planned.h"
#include "runtime/data_source.h"
#include "runtime/verify.h"

namespace shardwright::internal {
namespace {

using Json = nlohmann::ordered_json;

// The table of a larger job has one rank of each stage.
constexpr int kMaxListedRanks = 16;

void print_costs(const Plan& plan, const std::vector<RankCost>& costs) {
  constexpr std::string_view kRow = "{:>6} {:>6} {:>12} {:>14} {:>12}\n";
  const int stage_ranks = data_of(plan).stage_ranks;
  const int stride = plan.devices() > kMaxListedRanks ? stage_ranks : 1;
  std::cout << fmt::format(kRow, "rank", "stage", "arena", "matrix a step", "sent a step");
  for (int rank = 0; rank < plan.devices(); rank += stride) {
    std::cout << fmt::format(kRow, rank, rank / stage_ranks, show_bytes(costs[rank].arena_bytes),
                             show_flops(costs[rank].matrix_flops),
                             show_bytes(costs[rank].bytes_sent));
  }
}

Json ranks_as_json(const Plan& plan, const std::vector<RankCost>& costs) {
  Json ranks = Json::array();
  for (int rank = 0; rank < plan.devices(); ++rank) {
    ranks.push_back({{"rank", rank},
                     {"stage", rank / data_of(plan).stage_ranks},
                     {"arena_bytes", costs[rank].arena_bytes},
                     {"matrix_flops", costs[rank].matrix_flops},
                     {"bytes_sent", costs[rank].bytes_sent}});
  }
  return ranks;
}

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
  job.parallel = {};
  job.options.mode = Mode::kStandAlone;
  job.options.num_micro_batches = 1;
  costs.push_back(costs_of(plan_job(job))[0]);
  if (const Fit fit = judge_fit(costs, DeviceKind::kCpu, 0); !fit.fits) {
    throw ValueError(fmt::format(
        "this job is too large to verify here: {}. Try a smaller --global-batch, --seq or model.",
        fit.reason));
  }
}

}  // namespace

int plan_command(const JobFlags& flags, bool json, bool kernels) {
  const ModelJob job = resolve(flags, kDefaultTrainSteps);
  const auto start = std::chrono::steady_clock::now();
  const Plan plan = plan_job(job);
  const std::chrono::duration<double> planning = std::chrono::steady_clock::now() - start;
  const std::vector<RankCost> costs = costs_of(plan);
  const Fit fit = judge_fit(costs, job.options.device, flags.memory);

  if (json) {
    Json answer = {{"fits", fit.fits},
                   {"fit_reason", fit.reason},
                   {"step_seconds", nullptr},
                   {"peak_bytes", plan.peak_bytes()},
                   {"planning_seconds", planning.count()},
                   {"parallel", parallel_text(job)},
                   {"devices", plan.devices()},
                   {"device", to_string(job.options.device)},
                   {"precision", to_string(job.options.precision)},
                   {"warnings", plan.warnings()},
                   {"ranks", ranks_as_json(plan, costs)}};
    if (kernels) answer["kernels"] = Json::parse(KernelTable(data_of(plan)).to_json());
    std::cout << answer.dump(2) << '\n';
    return kExitDone;
  }
  std::cout << plan << (kernels ? KernelTable(data_of(plan)).to_text() : "") << '\n'
            << describe(flags.model, job) << '\n';
  print_costs(plan, costs);
  std::cout << fmt::format("It {}: {}.\nPlanned in {:.2f} s.\n", fit.fits ? "fits" : "does not fit",
                           fit.reason, planning.count());
  return kExitDone;
}

int verify_command(JobFlags flags, bool json) {
  flags.device = DeviceKind::kCpu;
  flags.precision = Precision::kFp64;
  const ModelJob job = resolve(flags, kDefaultVerifySteps);
  const Plan plan = plan_job(job);
  require_room_to_verify(plan, job);
  const Verification result =
      verify(plan, sample_feeds(plan, job, !flags.data.empty()), static_cast<int>(job.steps));

  if (json) {
    const Json answer = {
        {"ok", result.ok},       {"error", result.error}, {"tolerance", result.tolerance},
        {"worst", result.worst}, {"steps", job.steps},    {"parallel", parallel_text(job)}};
    std::cout << answer.dump(2) << '\n';
  } else {
    std::cout << fmt::format(
        "{}\n{} one device over {} step(s): the largest relative difference is {:.2g}{}, and the "
        "tolerance {:g}.\n",
        describe(flags.model, job), result.ok ? "It matches" : "It DIFFERS from", job.steps,
        result.error, result.worst.empty() ? "" : " (" + result.worst + ")", result.tolerance);
  }
  return result.ok ? kExitDone : kExitFailed;
}

}  // namespace shardwright::internal
