// Degrees of parallelism, as `--parallel` takes them, and the marks that they stand for.
#pragma once

#include <string>
#include <string_view>

#include "core/graph/degrees.h"
#include "models/language_model.h"

namespace shardwright::models {

using Recompute = shardwright::Recompute;

struct Parallel {
  bool automatic = false;  // The text had "auto". That writes no mark, and sets only `given`.
  int dp = 1;
  int tp = 1;
  int pp = 1;
  int num_micro_batches = 1;
  Recompute recompute = Recompute::kNone;
  int zero = 0;
  int zero_group = 0;
  int cp = 1;
  int ep = 1;
  bool sp = false;
  int virtual_stages = 1;
  PipelineSchedule pipeline_schedule = PipelineSchedule::kOneFOneB;
  // What the text said. The rest above is the plainest choice, and a search may better it.
  Degrees given = {};

  int devices() const { return dp * tp * pp * cp * ep; }
};

// Reads "auto" or a list such as "dp=2,tp=-1,micro_batch_size=4", and fills in what it leaves
// open. With `devices` 0, the degrees decide the device count. Bad text is a ValueError.
Parallel parse_parallel(std::string_view text, int devices, int64_t global_batch);

// "dp=2,tp=2,pp=1,num_micro_batches=1,recompute=none"
std::string to_string(const Parallel& parallel);

// Writes `shard`, `set_stage` and `recompute` marks, and nothing else. Plan the model with
// `devices()`, `num_micro_batches`, `virtual_stages`, `pipeline_schedule`, `zero` and `zero_group`.
void mark(const LanguageModel& model, const Parallel& parallel);

}  // namespace shardwright::models
