// Gives a built-in model its parallel layout.
#pragma once

#include <string_view>

#include "core/graph/parallel.h"
#include "models/language_model.h"

namespace shardwright::models {

using Recompute = shardwright::Recompute;
using Parallel = shardwright::Parallel;
using shardwright::to_string;

// Reads "auto" or a list such as "dp=2,tp=-1,micro_batch_size=4", and fills in what it leaves
// open. With `devices` 0, the degrees decide the device count. Bad text is a ValueError.
Parallel parse_parallel(std::string_view text, int devices, int64_t global_batch);

// Records the layout in the model's graph, and returns it as it will be planned. A plan of that
// graph then has it as the default of `PlanOptions::parallel` and `devices`. Degrees that are more
// than the model's heads, layers or experts are a ValueError.
Parallel mark(const LanguageModel& model, const Parallel& parallel);

}  // namespace shardwright::models
