// The search's estimates, against the simulated time and the arena of the plans that they stand
// for.
#include "core/graph/parallel.h"
#include "models/language_model.h"
#include "parallel/search/candidates.h"
#include "parallel/search/search.h"
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

// Estimated figures over those of the plan.
struct EstimateRatios {
  double seconds = 0;
  double bytes = 0;
};

EstimateRatios estimate_over_plan(const std::string& preset, int64_t batch,
                                  const std::string& layout, DType state = DType::kFloat32) {
  constexpr int64_t kAmpleMemory = int64_t{1} << 50;
  models::Config config = models::preset(preset);
  config.layers = 4;
  config.batch = batch;
  const Parallel parallel = internal::parse_parallel(layout, 0, batch);
  const PlanOptions options = {.optimizer = optim::AdamW{},
                               .clip_norm = 1,
                               .devices = parallel.devices(),
                               .mode = Mode::kAuto,
                               .device = DeviceKind::kCuda,
                               .precision = Precision::kBf16Mixed,
                               .cluster = "h100:1x8",
                               .memory = kAmpleMemory,
                               .fixed = {.dp = parallel.dp,
                                         .tp = parallel.tp,
                                         .pp = parallel.pp,
                                         .cp = 1,
                                         .ep = 1,
                                         .sp = parallel.sp,
                                         .virtual_stages = 1,
                                         .num_micro_batches = parallel.num_micro_batches,
                                         .recompute = parallel.recompute,
                                         .zero = parallel.zero,
                                         .pipeline_schedule = parallel.pipeline_schedule},
                               .optimizer_dtype = state};
  const Tensor loss = models::build(config).loss;
  const Plan step = plan(loss, options);
  const internal::Planned request = internal::request_for({loss}, options);
  const internal::SearchGraph graph =
      internal::search_graph_of(*request.graph, request.outputs, request.options);
  const internal::Estimate estimate =
      internal::list_candidates(graph, request.options, options.fixed,
                                internal::cluster_of(options), kAmpleMemory, /*thorough=*/false)
          .list.at(0)
          .estimate;
  return {estimate.time.total() / step.step_seconds(),
          estimate.bytes / static_cast<double>(step.peak_bytes())};
}

// The state is half of this plan's memory, so an estimate that kept it wide would be a third more.
TEST(Estimate, FollowsTheOptimizersDtype) {
  EXPECT_NEAR(estimate_over_plan("llama-1b", 1, "dp=1", DType::kBFloat16).bytes,
              estimate_over_plan("llama-1b", 1, "dp=1").bytes, 0.08);
}

TEST(Estimate, IsCloseToTheSimulatorUnderEachOfThePlannersPolicies) {
  for (const auto& [preset, batch, layout] :
       std::vector<std::tuple<std::string, int64_t, std::string>>{
           {"gpt2-124m", 32, "dp=1"},                      // The head is chunked.
           {"gpt2-124m", 64, "dp=2,zero=3"},               // So it is if its weight is gathered,
           {"gpt2-124m", 32, "dp=1,recompute=selective"},  // or its input is recomputed.
           {"gpt2-124m", 64, "tp=2,num_micro_batches=2"},
           {"llama-1b", 1, "dp=1"},  // There is no room for the bf16 weight cache.
           {"llama-1b", 16, "dp=1"},
           {"llama-1b", 16, "dp=4,zero=1,num_micro_batches=2"},
           {"llama-1b", 16, "dp=4,zero=2"},
           {"llama-1b", 16, "dp=4,zero=3,num_micro_batches=2"},
           {"llama-1b", 16, "dp=2,recompute=full"},
           {"llama-1b", 16, "tp=2,sp=1,recompute=selective"},
           {"llama-1b", 32, "pp=2,num_micro_batches=4"},
           {"llama-1b", 32, "pp=2,num_micro_batches=4,schedule=zero_bubble"}}) {
    const EstimateRatios ratios = estimate_over_plan(preset, batch, layout);
    EXPECT_NEAR(ratios.seconds, 1, 0.12) << preset << " " << layout;
    EXPECT_NEAR(ratios.bytes, 1, 0.2) << preset << " " << layout;
  }
}

}  // namespace
}  // namespace shardwright::testing
