// `plan`, which starts no worker.
#include <fmt/format.h>

#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>

#include "core/base/units.h"
#include "core/io/files.h"
#include "launcher/cli/kernel_table.h"
#include "launcher/cli/model_job.h"
#include "launcher/os/exit_status.h"
#include "parallel/cost/overhead.h"
#include "parallel/explain/explanation.h"
#include "parallel/plan/saved_plan.h"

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

Json time_as_json(const StepTime& time) {
  return {
      {"compute", time.compute}, {"communication", time.communication}, {"bubble", time.bubble}};
}

void add_explanation(const Explanation& why, Json& answer) {
  answer["step_seconds"] = why.time.total();
  answer["cluster"] = why.cluster.name;
  answer["seconds"] = time_as_json(why.time);
  for (size_t kind = 0; kind < kMemoryKinds.size(); ++kind)
    answer["memory"][std::string(kMemoryKinds[kind])] = why.memory.peak[kind];
  if (why.search == nullptr) return;
  if (!why.search->fits)
    answer["fewest_devices"] =
        why.search->fewest_devices > 0 ? Json(why.search->fewest_devices) : Json();
  Json& rivals = answer["runners_up"] = Json::array();
  for (const Rival& rival : why.search->rivals) {
    rivals.push_back({{"parallel", rival.parallel},
                      {"step_seconds", rival.time.total()},
                      {"seconds", time_as_json(rival.time)},
                      {"peak_bytes", rival.bytes},
                      {"simulated", rival.simulated},
                      {"why", why.why_it_lost(rival)}});
  }
}

void add_reserve(const Plan& plan, Json& answer) {
  const Overhead overhead = overhead_of(data_of(plan), cluster_of(plan.options()));
  answer["reserve"] = {{"process", reserve_bytes(plan.options().device)},
                       {"cuda_graphs", overhead.graph_bytes},
                       {"nccl", overhead.nccl_bytes}};
  answer["cuda_graphs"] = {{"count", overhead.graphs.graphs},
                           {"launches", overhead.graphs.launches}};
}

void write_files(const Plan& plan, const ModelJob& job, const JobFlags& flags,
                 const PlanFlags& wanted) {
  try {
    if (!wanted.html.empty()) write_atomically(wanted.html, plan.to_html());
    if (!wanted.save.empty())
      save_plan(plan, wanted.save, {job.name, job.batch, job.seq, flags.loss});
  } catch (const Error& error) {
    throw ValueError(error.what());
  }
}

}  // namespace

int plan_command(JobFlags flags, const PlanFlags& wanted, bool json) {
  flags.only_planned = true;
  const ModelJob job = resolve(flags, kDefaultTrainSteps);
  const auto start = std::chrono::steady_clock::now();
  const Plan plan = plan_job(job);
  const std::chrono::duration<double> planning = std::chrono::steady_clock::now() - start;
  const std::vector<RankCost> costs = costs_of(plan);
  const Fit fit = judge_fit(plan, costs, flags);
  write_files(plan, job, flags, wanted);
  if (json) {
    Json answer = {{"fits", fit.fits},
                   {"fit_reason", fit.reason},
                   {"step_seconds", nullptr},
                   {"peak_bytes", plan.peak_bytes()},
                   {"reserve_bytes", reserve_of(plan)},
                   {"planning_seconds", planning.count()},
                   {"parallel", plan.parallel()},
                   {"devices", plan.devices()},
                   {"device", to_string(job.options.device)},
                   {"precision", to_string(job.options.precision)},
                   {"warnings", plan.warnings()}};
    add_reserve(plan, answer);
    add_explanation(Explanation(plan), answer);
    answer["ranks"] = ranks_as_json(plan, costs);
    if (wanted.kernels) answer["kernels"] = Json::parse(KernelTable(data_of(plan)).to_json());
    if (wanted.marks) answer["marks"] = plan.marks();
    std::cout << answer.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
  } else if (wanted.marks) {
    std::cout << plan.marks();
  } else {
    std::cout << plan << (wanted.kernels ? KernelTable(data_of(plan)).to_text() : "") << '\n'
              << describe(job, plan) << '\n';
    print_costs(plan, costs);
    std::cout << fmt::format("It {}: {}.\nPlanned in {:.2f} s.\n",
                             fit.fits ? "fits" : "does not fit", fit.reason, planning.count());
  }
  return kExitDone;
}

}  // namespace shardwright::internal
