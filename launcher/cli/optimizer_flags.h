// The optimizer that the command makes, and its defaults.
#pragma once

#include "launcher/cli/model_job.h"

namespace shardwright::internal {

// Sets the job's optimizer: that of the checkpoint if there is one, and else AdamW, with the
// settings that the flags give. The job must have its model and its steps.
void choose_optimizer(const JobFlags& flags, ModelJob& job);

// Moves the job's end, and with it that of a schedule that decays.
void set_steps(ModelJob& job, int64_t steps);

}  // namespace shardwright::internal
