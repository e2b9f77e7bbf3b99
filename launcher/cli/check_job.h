// Turns the flags of `train` into a planned job, and checks all its input before any worker starts.
#pragma once

#include "launcher/cli/commands.h"
#include "launcher/job/training_job.h"
#include "launcher/job/validation.h"
#include "launcher/start/launch_environment.h"
#include "runtime/data/data_source.h"

namespace shardwright::internal {

struct CheckedJob {
  TrainingJob training;
  CheckedData data;
  const char* unit;  // What its throughput counts: "tokens" or "samples".
  std::optional<Validation> validation;
  std::string heading;  // The first lines to print, from "Training ..." to a final newline.
};

// Throws a ValueError for any bad input. `poll` is called often.
CheckedJob check_job(JobFlags flags, const RunFlags& run, const LaunchEnvironment& environment,
                     const std::function<void()>& poll);

}  // namespace shardwright::internal
