// What a trainer is asked to train, and whether that continues the run in its folder.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "launcher/run/run_settings.h"
#include "parallel/plan.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/data/data_source.h"

namespace shardwright::internal {

struct TrainingJob {
  Plan plan;
  // Plans the same job for another number of devices, after a host is lost or has come back. It
  // throws an Error for a number that the job cannot use.
  std::function<Plan(int devices)> plan_for;
  // One line, for `status`.
  std::function<std::string(const Plan&)> describe;
  int64_t steps = 0;  // 0 if it has no set end.
  int64_t batch = 0;  // Samples in a step.
  int64_t seq = 1;    // Tokens in a sample.
  RunState state;     // What its checkpoints record, apart from its progress.
};

// The state from which the job will resume, if any. It warns of each setting that has changed. A
// checkpoint that the job cannot continue, or cannot start from, is a ValueError.
std::optional<RunState> check_resumable(const RunSettings& settings, const TrainingJob& job);

// Throws a ValueError that names the difference, and says what the user can do about it.
[[noreturn]] void refuse_other_data(const DataDifference& difference);

}  // namespace shardwright::internal
