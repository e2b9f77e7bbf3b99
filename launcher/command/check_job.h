// From the flags of `train` to a job that nothing in its input stands against.
#pragma once

#include "launcher/command/commands.h"
#include "launcher/job/validation.h"
#include "launcher/run/run.h"

namespace shardwright::internal {

struct CheckedJob {
  RunJob run;
  DataSource source;
  const char* unit;  // What its rate counts.
  std::optional<Validation> validation;
};

// Whatever is wrong is a ValueError. `poll` is called often.
CheckedJob check_job(const JobFlags& flags, const RunFlags& run, const Site& site,
                     const std::function<void()>& poll);

}  // namespace shardwright::internal
