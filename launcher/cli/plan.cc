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
#include "launcher/os/host.h"
#include "parallel/cost/overhead.h"
#include "parallel/explain/summary.h"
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
  std::cout << fmt::format(kRow, "rank", "stage", "arena", "matmul a step", "sent a step");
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

Json slow_paths_as_json(const std::vector<SlowPath>& paths) {
  Json list = Json::array();
  for (const SlowPath& path : paths) {
    list.push_back({{"kind", path.kind},
                    {"node", path.node},
                    {"count", path.count},
                    {"location", path.location},
                    {"why", path.why},
                    {"remedy", path.remedy},
                    {"extra_seconds", path.extra_seconds},
                    {"extra_bytes", path.extra_bytes}});
  }
  return list;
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

// The summary, with what only the command knows: the model's name, --memory and this host.
PlanSummary summarize(const Plan& plan, const ModelJob& job, const JobFlags& flags,
                      const Fit& fit) {
  PlanSummary summary(plan);
  const auto* loss = std::get_if<Tensor>(&job.model);
  summary.model =
      loss == nullptr ? job.name : fmt::format("{} (the loss is \"{}\")", job.name, loss->name());
  summary.fits = fit.fits;
  summary.fit_reason = fit.reason;
  const Cluster& cluster = summary.explanation.cluster;
  if (flags.memory > 0) {
    summary.capacity = flags.memory;
  } else if (cluster.device == DeviceKind::kCpu && cluster.memory == 0) {
    summary.capacity = usable_memory() / plan.devices();
  }
  return summary;
}

void print_nodes(const Plan& plan, const std::vector<RankCost>& costs) {
  std::cout << '\n';
  for (const std::string& line : slow_path_lines(plan.slow_paths())) std::cout << line << '\n';
  for (const std::string& notice : notices_of(PlanAccess::get(plan))) std::cout << notice << '\n';
  std::cout << table_of_nodes(PlanAccess::get(plan)) << '\n';
  print_costs(plan, costs);
}

void dump_passes(const Plan& plan, const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error)
    throw ValueError(
        fmt::format("cannot make the folder \"{}\": {}", folder.string(), error.message()));
  int number = 0;
  for (const auto& [pass, text] : print_passes(plan))
    write_atomically(folder / fmt::format("{:02}-{}.txt", ++number, pass), text);
}

void write_files(const PlanSummary& summary, const ModelJob& job, const JobFlags& flags,
                 const PlanFlags& wanted) {
  const Plan& plan = summary.explanation.plan;
  try {
    if (!wanted.html.empty()) write_atomically(wanted.html, summary.to_html());
    if (!wanted.dump_passes.empty()) dump_passes(plan, wanted.dump_passes);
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
  const PlanSummary summary = summarize(plan, job, flags, fit);
  write_files(summary, job, flags, wanted);
  if (json) {
    Json answer = {{"fits", fit.fits},
                   {"fit_reason", fit.reason},
                   {"step_seconds", nullptr},
                   {"tokens_per_s", summary.throughput.tokens_per_s},
                   {"mfu", summary.throughput.mfu},
                   {"model_flops", summary.throughput.model_flops},
                   {"peak_bytes", plan.peak_bytes()},
                   {"reserve_bytes", summary.reserve},
                   {"planning_seconds", planning.count()},
                   {"parallel", plan.parallel()},
                   {"layout", summary.explanation.layout.degrees},
                   {"devices", plan.devices()},
                   {"device", to_string(job.options.device)},
                   {"precision", to_string(job.options.precision)},
                   {"warnings", plan.warnings()},
                   {"slow_paths", slow_paths_as_json(summary.slow_paths)}};
    add_reserve(plan, answer);
    add_explanation(summary.explanation, answer);
    answer["ranks"] = ranks_as_json(plan, costs);
    if (wanted.kernels) answer["kernels"] = Json::parse(KernelTable(data_of(plan)).to_json());
    if (wanted.marks) answer["marks"] = plan.marks();
    std::cout << answer.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
  } else if (wanted.marks) {
    std::cout << plan.marks();
  } else {
    std::cout << summary.to_text()
              << fmt::format("Planned in {:.2f} s.{}\n", planning.count(),
                             wanted.nodes ? "" : " --nodes lists each node and each rank.");
    if (wanted.nodes) print_nodes(plan, costs);
    if (wanted.kernels) std::cout << KernelTable(data_of(plan)).to_text();
  }
  return kExitDone;
}

}  // namespace shardwright::internal
