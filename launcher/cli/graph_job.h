// What the command's flags mean for a graph from a file, which has its own shapes and marks.
#pragma once

#include "launcher/cli/model_job.h"

namespace shardwright::internal {

// Fills in the model, the batch and the data.
ModelJob graph_job(const JobFlags& flags);

}  // namespace shardwright::internal
