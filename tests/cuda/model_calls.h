// The calls of a model's training step on CUDA.
#pragma once

#include <string>
#include <vector>

#include "core/device/call.h"
#include "models/language_model.h"
#include "parallel/plan.h"

namespace shardwright::internal {

// AdamW with clipping. `parallel` is as `--parallel` takes it.
Plan plan_step(const models::Config& config, DeviceKind device, Precision precision,
               const std::string& parallel = "dp=1");

// One call for each distinct CUDA text in a preset's step on one GPU, in mixed precision.
std::vector<Call> distinct_kernels(const std::string& preset);
std::vector<Call> distinct_kernels(const Plan& step);

}  // namespace shardwright::internal
