#include "models/parallel.h"

#include "core/graph/ir.h"

namespace shardwright::models {
namespace {

// A program may set the fields of a Parallel itself. Those that differ from what `given` implies
// then count as given too.
Parallel with_fields_given(Parallel parallel, int64_t batch) {
  if (parallel.automatic) return parallel;
  Degrees& given = parallel.given;
  given.tp = parallel.tp;
  given.pp = parallel.pp;
  given.cp = parallel.cp;
  given.ep = parallel.ep;
  const auto implied = [&] {
    return models::parse_parallel(internal::text_with_open_dp(parallel), parallel.devices(), batch);
  };
  const auto give = [&](auto field, auto choice) {
    if (parallel.*field != implied().*field) given.*choice = parallel.*field;
  };
  give(&Parallel::sp, &Degrees::sp);
  give(&Parallel::recompute, &Degrees::recompute);
  give(&Parallel::zero, &Degrees::zero);
  give(&Parallel::zero_group, &Degrees::zero_group);
  give(&Parallel::virtual_stages, &Degrees::virtual_stages);
  give(&Parallel::pipeline_schedule, &Degrees::pipeline_schedule);
  give(&Parallel::num_micro_batches, &Degrees::num_micro_batches);
  if (given.num_micro_batches) given.micro_batch_size.reset();
  return parallel;
}

}  // namespace

Parallel parse_parallel(std::string_view text, int devices, int64_t global_batch) {
  return internal::parse_parallel(text, devices, global_batch);
}

Parallel mark(const LanguageModel& model, const Parallel& parallel) {
  const Config& config = model.config;
  const Parallel fitted = internal::fit_to_model(
      with_fields_given(parallel, config.batch),
      {.heads = config.heads, .layers = config.layers, .experts = config.experts});
  internal::Ir& graph = *internal::GraphAccess::ir(model.graph);
  graph.parallel = internal::text_with_open_dp(fitted);
  graph.devices = fitted.devices();
  return fitted;
}

}  // namespace shardwright::models
