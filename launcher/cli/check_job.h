// From the flags of `train` to a job that nothing in its input stands against.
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
  const char* unit;  // What its rate counts.
  std::optional<Validation> validation;
  std::string heading;  // The first lines to print, from "Training ..." to a final newline.
};

// Whatever is wrong is a ValueError. `poll` is called often.
CheckedJob check_job(JobFlags flags, const RunFlags& run, const LaunchEnvironment& environment,
                     const std::function<void()>& poll);

}  // namespace shardwright::internal
