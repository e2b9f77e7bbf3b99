// The flags that a run's checkpoints record, so that `--resume` and `--init-from` need no others.
#pragma once

#include "launcher/cli/model_job.h"

namespace shardwright::internal {

// Adds the flags that the job's plan does not state to `settings`.
void record_flags(const JobFlags& flags, const RunFlags& run, const ModelJob& job, const Plan& plan,
                  Attrs& settings);

// Fills in the flags that were not given, from the checkpoint that the run resumes, or else the one
// of --init-from. It leaves out the layout, and does nothing if there is no such checkpoint.
void take_stored_flags(JobFlags& flags, RunFlags& run);

// Fills in the layout from that checkpoint. Call it once the launch environment has suggested a
// device count. If no count is given, the checkpoint's is used, and its layout is taken only if the
// counts are equal.
void take_stored_layout(JobFlags& flags);

}  // namespace shardwright::internal
