// The first lines that `train` prints.
#pragma once

#include <string>

#include "launcher/cli/model_job.h"

namespace shardwright::internal {

// The model, the layout, the optimizer, its rate, and the steps and epochs, each on a whole line.
std::string heading_of(const ModelJob& job, const Plan& plan, int64_t samples_per_epoch);

}  // namespace shardwright::internal
