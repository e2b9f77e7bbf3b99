// What `status` shows of a run, kept up to date by its launcher.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "launcher/coordinator.h"

namespace shardwright::internal {

enum class RunPhase : uint8_t { kStarting, kRunning, kDone, kStopped, kFailed };

// A step's line in metrics.jsonl.
struct Metrics {
  int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  double step_ms = 0;
  double tokens_per_s = 0;
};

// One line, whose numbers read back to the same bits.
std::string to_json(const Metrics& metrics);

// Any thread may use it.
class RunStatus {
 public:
  RunStatus(std::string job, int64_t steps, std::vector<RankCost> planned);

  void set_workers(std::vector<WorkerInfo> workers);
  void set_step(const Metrics& metrics, std::vector<RankReport> ranks);
  void set_phase(RunPhase phase, std::string error = "");

  std::string to_json() const;

 private:
  const std::string job_;
  const int64_t steps_;
  const std::vector<RankCost> planned_;

  mutable std::mutex mutex_;
  RunPhase phase_ = RunPhase::kStarting;
  std::string error_;
  std::vector<WorkerInfo> workers_;
  Metrics metrics_;
  std::vector<RankReport> measured_;
};

}  // namespace shardwright::internal
