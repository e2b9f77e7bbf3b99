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

// The same for the layout, once the site has had its say on the device count. A count that is
// still open is the checkpoint's, and the layout is taken only if the count is the same.
void take_stored_layout(JobFlags& flags);

}  // namespace shardwright::internal
