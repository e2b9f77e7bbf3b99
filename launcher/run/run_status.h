// What `status` shows of a run, kept up to date by its launcher.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "launcher/job/coordinator.h"

namespace shardwright::internal {

enum class RunPhase : uint8_t { kStarting, kRunning, kRestarting, kDone, kStopped, kFailed };

// Whether a status with this `state` is of a run that had not ended.
bool is_live_state(std::string_view state);

// A step's line in metrics.jsonl.
struct Metrics {
  int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  double step_ms = 0;
  double tokens_per_s = 0;
  std::optional<double> val_loss = std::nullopt;
  double ended_unix_seconds = 0;  // For TensorBoard. 0 means now.
};

// Every metric but the step, with its name.
std::vector<std::pair<const char*, double>> figures_of(const Metrics& metrics);
// One line, whose numbers read back to the same bits.
std::string to_json(const Metrics& metrics);

// `busy` has each rank's time for a unit of work. Returns the rank that holds the others up, if one
// does.
std::optional<int> find_straggler(const std::vector<double>& busy);

// Any thread may use it.
class RunStatus {
 public:
  // `steps` is 0 if the run has no set end. It is called again when the job is planned again.
  void describe_job(std::string job, int64_t steps, const PlanData& plan);
  void set_metrics_url(std::string url);
  // `why` is the error, or for kStopped what stopped it.
  void set_phase(RunPhase phase, std::string why = "");
  // Records that the workers are about to do the step after this one.
  void rewind(int64_t step);
  void set_step(const Metrics& metrics);
  // Records that a step was skipped because it was not finite. It has no metrics.
  void pass_over(int64_t step);
  void set_checkpoint(int64_t step);

  RunPhase phase() const;
  std::string to_json(const std::vector<WorkerView>& workers) const;

 private:
  mutable std::mutex mutex_;
  std::string job_;
  int64_t steps_ = 0;
  int stage_ranks_ = 1;
  std::shared_ptr<const std::vector<RankCost>> planned_ = std::make_shared<std::vector<RankCost>>();
  std::string metrics_url_;

  RunPhase phase_ = RunPhase::kStarting;
  std::string why_;
  int restarts_ = 0;
  std::optional<int64_t> checkpoint_;
  int64_t step_ = 0;
  std::optional<Metrics> metrics_;  // Those of the present workers' last step.
};

}  // namespace shardwright::internal
