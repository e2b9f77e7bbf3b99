#include "launcher/run/run_status.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace shardwright::internal {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kPhaseNames = {"starting", "running", "restarting",
                                    "done",     "stopped", "failed"};
constexpr double kStragglerRatio = 1.3;

Json metrics_as_json(const Metrics& metrics) {
  Json json = {{"step", metrics.step}};
  for (const auto& [name, value] : figures_of(metrics)) json[name] = value;
  return json;
}

Json worker_as_json(const WorkerView& worker, const RankCost& planned) {
  const StepStats& last = worker.timing.last;
  return {{"rank", worker.info.rank},
          {"host", worker.info.host},
          {"pid", worker.info.pid},
          {"address", worker.info.address},
          {"activity", describe(worker.activity)},
          {"step", worker.activity.step},
          {"writing_checkpoint", worker.writing_checkpoint},
          {"silent_seconds", worker.silence.count()},
          {"compute_ms", last.compute_ms},
          {"comm_wait_ms", last.comm_wait_ms},
          {"data_wait_ms", last.data_wait_ms},
          {"resident_bytes", worker.resident_bytes},
          {"peak_resident_bytes", worker.timing.peak_resident_bytes},
          {"matrix_flops", last.matrix_flops},
          {"bytes_sent", last.bytes_sent},
          {"planned",
           {{"arena_bytes", planned.arena_bytes},
            {"matrix_flops", planned.matrix_flops},
            {"bytes_sent", planned.bytes_sent}}}};
}

// Stages and uneven shards differ in their work, so each rank's time is divided by its planned
// matmul FLOPs.
std::optional<int> straggler_among(const std::vector<WorkerView>& workers,
                                   const std::vector<RankCost>& planned) {
  constexpr int64_t kStepsToJudge = 3;
  if (workers.size() != planned.size()) return std::nullopt;
  const bool has_matmuls =
      std::ranges::all_of(planned, [](const RankCost& cost) { return cost.matrix_flops > 0; });
  std::vector<double> busy;
  for (const WorkerView& worker : workers) {
    if (worker.timing.steps < kStepsToJudge) return std::nullopt;
    const int64_t work = has_matmuls ? planned[worker.info.rank].matrix_flops : 1;
    busy.push_back(worker.timing.busy_ms / static_cast<double>(work));
  }
  return find_straggler(busy);
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

bool is_live_state(std::string_view state) {
  const auto ended = kPhaseNames.begin() + static_cast<int>(RunPhase::kDone);
  return std::find(kPhaseNames.begin(), ended, state) != ended;
}

std::vector<std::pair<const char*, double>> figures_of(const Metrics& metrics) {
  std::vector<std::pair<const char*, double>> figures = {{"loss", metrics.loss},
                                                         {"grad_norm", metrics.grad_norm},
                                                         {"lr", metrics.lr},
                                                         {"step_ms", metrics.step_ms},
                                                         {"tokens_per_s", metrics.tokens_per_s}};
  if (const auto loss = metrics.val_loss)
    figures.insert(figures.end(), {{"val_loss", *loss}, {"val_perplexity", std::exp(*loss)}});
  return figures;
}

std::string to_json(const Metrics& metrics) { return metrics_as_json(metrics).dump(); }

std::optional<int> find_straggler(const std::vector<double>& busy) {
  if (busy.size() < 2) return std::nullopt;
  const auto slowest = std::ranges::max_element(busy);
  std::vector<double> sorted = busy;
  const auto middle = sorted.begin() + (std::ssize(sorted) - 1) / 2;
  std::ranges::nth_element(sorted, middle);
  if (*slowest <= *middle * kStragglerRatio) return std::nullopt;
  return slowest - busy.begin();
}

void RunStatus::describe_job(std::string job, int64_t steps, const PlanData& plan) {
  auto planned = std::make_shared<std::vector<RankCost>>();
  for (int rank = 0; rank < plan.ranks(); ++rank) planned->push_back(cost_of(plan, rank));
  const std::lock_guard lock(mutex_);
  job_ = std::move(job);
  steps_ = steps;
  stage_ranks_ = plan.stage_ranks;
  planned_ = std::move(planned);
}

void RunStatus::set_metrics_url(std::string url) {
  const std::lock_guard lock(mutex_);
  metrics_url_ = std::move(url);
}

void RunStatus::set_phase(RunPhase phase, std::string why) {
  const std::lock_guard lock(mutex_);
  phase_ = phase;
  why_ = std::move(why);
  if (phase == RunPhase::kRestarting) ++restarts_;
}

void RunStatus::rewind(int64_t step) {
  const std::lock_guard lock(mutex_);
  step_ = step;
  metrics_.reset();
}

void RunStatus::set_step(const Metrics& metrics) {
  const std::lock_guard lock(mutex_);
  step_ = metrics.step;
  metrics_ = metrics;
}

void RunStatus::pass_over(int64_t step) {
  const std::lock_guard lock(mutex_);
  step_ = step;
}

void RunStatus::set_checkpoint(int64_t step) {
  const std::lock_guard lock(mutex_);
  checkpoint_ = step;
}

RunPhase RunStatus::phase() const {
  const std::lock_guard lock(mutex_);
  return phase_;
}

std::string RunStatus::to_json(const std::vector<WorkerView>& workers) const {
  std::unique_lock lock(mutex_);
  Json status = {{"version", kRunFormatVersion},
                 {"job", job_},
                 {"state", kPhaseNames[static_cast<int>(phase_)]},
                 {"error", text_or_null(phase_ == RunPhase::kStopped ? "" : why_)},
                 {"stopped_by", text_or_null(phase_ == RunPhase::kStopped ? why_ : "")},
                 {"step", step_},
                 {"steps", steps_ > 0 ? Json(steps_) : Json()},
                 {"metrics", metrics_ ? metrics_as_json(*metrics_) : Json()},
                 {"checkpoint_step", checkpoint_ ? Json(*checkpoint_) : Json()},
                 {"restarts", restarts_},
                 {"straggler", Json()},
                 {"metrics_url", text_or_null(metrics_url_)},
                 {"workers", Json::array()}};
  const std::shared_ptr<const std::vector<RankCost>> planned = planned_;
  const int stage_ranks = stage_ranks_;
  lock.unlock();  // The job's own thread needs it at every step.
  if (const auto straggler = straggler_among(workers, *planned)) status["straggler"] = *straggler;
  for (const WorkerView& worker : workers) {
    const int rank = worker.info.rank;
    // The workers of an earlier plan are known until the next ones start.
    if (rank >= std::ssize(*planned)) continue;
    status["workers"].emplace_back(worker_as_json(worker, (*planned)[rank]))["stage"] =
        rank / stage_ranks;
  }
  // An error may quote a path that is not UTF-8.
  return status.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace shardwright::internal
