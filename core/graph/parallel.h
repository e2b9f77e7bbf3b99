// The text that `parallel=` and `--parallel` take, such as "dp=2,tp=2,zero=3". What it means for a
// graph is in parallel/recipes/.
#pragma once

#include <string>
#include <string_view>

#include "core/graph/degrees.h"

namespace shardwright {

// A `parallel=` text, with a default for each choice that it leaves out.
struct Parallel {
  // The text had "auto". Only `given` and `devices()` then have a meaning.
  bool automatic = false;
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
  // The choices that the text made. A search may improve on the defaults of the others.
  Degrees given = {};

  int devices() const { return dp * tp * pp * cp * ep; }
};

// "dp=2,tp=2,pp=1,num_micro_batches=1,recompute=none"
std::string to_string(const Parallel& parallel);

namespace internal {

// Reads "auto", a list such as "dp=2,tp=-1,micro_batch_size=4", or both. With `devices` 0, the
// degrees decide the device count; otherwise a list with no dp gives dp the devices that remain.
// A choice in `overrides` replaces the text's, but a list's five degrees stay. Bad text is a
// ValueError.
Parallel parse_parallel(std::string_view text, int devices, int64_t global_batch,
                        const Degrees& overrides = {});

// A text for the choices in `parallel.given`. A list's dp is -1, so it suits other device counts.
std::string text_with_open_dp(const Parallel& parallel);

// What limits a model's degrees. A model with no attention has 0 heads and 0 layers.
struct ModelSizes {
  int64_t heads = 0;
  int64_t layers = 0;
  int64_t experts = 0;
};

// Throws a ValueError if a list would leave devices with no head, layer or expert. An interleaved
// schedule gets two virtual stages if the list gives no number and the model has enough layers.
Parallel fit_to_model(Parallel parallel, const ModelSizes& sizes);

}  // namespace internal
}  // namespace shardwright
