#include "tests/cuda/model_calls.h"

#include <set>

#include "kernels/cuda/source.h"
#include "models/parallel.h"
#include "parallel/planned.h"

namespace shardwright::internal {

Plan plan_step(const models::Config& config, DeviceKind device, Precision precision,
               const std::string& parallel) {
  const models::LanguageModel model = models::build(config);
  const models::Parallel degrees = models::parse_parallel(parallel, 0, config.batch);
  models::mark(model, degrees);
  return plan(model.loss, {.optimizer = optim::AdamW{.lr = 1e-2},
                           .clip_norm = 1,
                           .devices = degrees.dp * degrees.tp * degrees.pp,
                           .num_micro_batches = degrees.num_micro_batches,
                           .device = device,
                           .precision = precision});
}

std::vector<Call> distinct_kernels(const std::string& preset) {
  return distinct_kernels(
      plan_step(models::preset(preset), DeviceKind::kCuda, Precision::kBf16Mixed));
}

std::vector<Call> distinct_kernels(const Plan& step) {
  std::set<std::string> texts;
  std::vector<Call> calls;
  for (const Call& call : PlanAccess::get(step).data->program_of(0).calls) {
    if (has_cuda_source(call) && texts.insert(cuda_source(call).text).second) calls.push_back(call);
  }
  return calls;
}

}  // namespace shardwright::internal
