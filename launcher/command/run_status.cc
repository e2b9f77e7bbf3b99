// The status document: how a launcher writes it, and how `status` reads it.
#include "launcher/command/run_status.h"

#include <fmt/format.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "launcher/command/commands.h"
#include "launcher/command/run_folder.h"
#include "launcher/command/units.h"

namespace shardwright::internal {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kPhaseNames = {"starting", "running", "done", "stopped", "failed"};

Json metrics_as_json(const Metrics& metrics) {
  return {{"step", metrics.step},           {"loss", metrics.loss},
          {"grad_norm", metrics.grad_norm}, {"lr", metrics.lr},
          {"step_ms", metrics.step_ms},     {"tokens_per_s", metrics.tokens_per_s}};
}

Json worker_as_json(const WorkerInfo& worker, const RankReport& measured, const RankCost& planned) {
  return {{"rank", worker.rank},
          {"host", worker.host},
          {"pid", worker.pid},
          {"compute_ms", measured.stats.compute_ms},
          {"comm_wait_ms", measured.stats.comm_wait_ms},
          {"data_wait_ms", measured.stats.data_wait_ms},
          {"peak_resident_bytes", measured.peak_resident_bytes},
          {"matrix_flops", measured.stats.matrix_flops},
          {"bytes_sent", measured.stats.bytes_sent},
          {"planned",
           {{"arena_bytes", planned.arena_bytes},
            {"matrix_flops", planned.matrix_flops},
            {"bytes_sent", planned.bytes_sent}}}};
}

// An error may quote a path that is not UTF-8.
std::string dump(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

Json current_status(const std::filesystem::path& out) {
  const StoredRun run = read_run(out);
  if (run.live && run.endpoint) {
    if (const auto answer = fetch_status(*run.endpoint)) return Json::parse(*answer);
  }
  Json status = Json::parse(run.status);
  if (status.at("version") > kRunFormatVersion) {
    throw ValueError(fmt::format("{} is the run of a newer Shardwright", out.string()));
  }
  if (status.at("state") == "starting" || status.at("state") == "running") {
    status["step"] = run.steps;
    if (!run.live) status.update({{"state", "failed"}, {"error", "its launcher was killed"}});
  }
  return status;
}

std::string worker_table(const Json& workers) {
  constexpr std::string_view kRow = "{:>4} {:<12} {:>8} {:>10} {:>9} {:>9}  {:<23} {:<27} {}\n";
  std::string table = fmt::format(kRow, "rank", "host", "pid", "compute ms", "comm ms", "data ms",
                                  "resident (arena)", "matrix (planned)", "sent (planned)");
  for (const Json& worker : workers) {
    const auto time = [&](const char* key) {
      return fmt::format("{:.1f}", worker.at(key).get<double>());
    };
    const auto beside = [&](auto show, const char* key, const char* planned_key) {
      return fmt::format("{} ({})", show(worker.at(key)),
                         show(worker.at("planned").at(planned_key)));
    };
    table +=
        fmt::format(kRow, worker.at("rank").dump(), worker.at("host").get<std::string>(),
                    worker.at("pid").dump(), time("compute_ms"), time("comm_wait_ms"),
                    time("data_wait_ms"), beside(show_bytes, "peak_resident_bytes", "arena_bytes"),
                    beside(show_flops, "matrix_flops", "matrix_flops"),
                    beside(show_bytes, "bytes_sent", "bytes_sent"));
  }
  return table;
}

std::string status_as_text(const Json& status) {
  std::string text = fmt::format("{}\n{}, at step {} of {}", status.at("job").get<std::string>(),
                                 status.at("state").get<std::string>(), status.at("step").dump(),
                                 status.at("steps").dump());
  if (const Json& error = status.at("error"); !error.is_null()) {
    text += ": " + error.get<std::string>();
  } else if (const Json& metrics = status.at("metrics"); !metrics.is_null()) {
    text += fmt::format(": loss {:.4f}, {:.0f} tokens/s", metrics.at("loss").get<double>(),
                        metrics.at("tokens_per_s").get<double>());
  }
  return text + "\n" + (status.at("workers").empty() ? "" : worker_table(status.at("workers")));
}

}  // namespace

std::string to_json(const Metrics& metrics) { return metrics_as_json(metrics).dump(); }

RunStatus::RunStatus(std::string job, int64_t steps, std::vector<RankCost> planned)
    : job_(std::move(job)),
      steps_(steps),
      planned_(std::move(planned)),
      measured_(planned_.size()) {}

void RunStatus::set_workers(std::vector<WorkerInfo> workers) {
  const std::lock_guard lock(mutex_);
  workers_ = std::move(workers);
}

void RunStatus::set_step(const Metrics& metrics, std::vector<RankReport> ranks) {
  const std::lock_guard lock(mutex_);
  metrics_ = metrics;
  measured_ = std::move(ranks);
}

void RunStatus::set_phase(RunPhase phase, std::string error) {
  const std::lock_guard lock(mutex_);
  phase_ = phase;
  error_ = std::move(error);
}

std::string RunStatus::to_json() const {
  const std::lock_guard lock(mutex_);
  Json workers = Json::array();
  for (const WorkerInfo& worker : workers_) {
    workers.push_back(worker_as_json(worker, measured_[worker.rank], planned_[worker.rank]));
  }
  return dump({{"version", kRunFormatVersion},
               {"job", job_},
               {"state", kPhaseNames[static_cast<int>(phase_)]},
               {"error", error_.empty() ? Json() : Json(error_)},
               {"step", metrics_.step},
               {"steps", steps_},
               {"metrics", metrics_.step == 0 ? Json() : metrics_as_json(metrics_)},
               {"workers", workers}});
}

int status_command(const std::filesystem::path& out, bool json) {
  try {
    const Json status = current_status(out);
    std::cout << (json ? dump(status) + "\n" : status_as_text(status));
  } catch (const Json::exception& error) {
    throw ValueError(fmt::format("the status of {} is damaged: {}", out.string(), error.what()));
  }
  return kExitDone;
}

}  // namespace shardwright::internal
