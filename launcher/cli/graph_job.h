// What the command's flags mean for a graph from a file, which has its own shapes and marks.
#pragma once

#include "launcher/cli/model_job.h"

namespace shardwright::internal {

// Fills in the model, the batch, the degrees and the data.
ModelJob graph_job(const JobFlags& flags);

// What --parallel and --devices mean for a graph with this batch.
models::Parallel graph_degrees(const JobFlags& flags, int64_t batch);

}  // namespace shardwright::internal
