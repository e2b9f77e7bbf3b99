// Small language models under `--parallel` layouts, against one device.
#include <fmt/format.h>

#include "models/parallel.h"
#include "tests/arrays.h"
#include "tests/parallel/dice.h"

namespace shardwright::testing {
namespace {

using models::Family;
using ::testing::ElementsAre;

// Sizes that few layouts divide.
constexpr models::Config kGpt2 = {Family::kGpt2, 3, 8, 4, 4, 10, 11, true, 3, 5};
constexpr models::Config kLlama = {Family::kLlama, 3, 16, 8, 2, 10, 11, false, 3, 5};

struct Marked {
  Marked(const models::Config& config, std::string_view text,
         PlanOptions options = {.optimizer = optim::SGD{0.5}, .clip_norm = 0.1})
      : model(models::build(config)), plan(planned(text, std::move(options))) {}

  Plan planned(std::string_view text, PlanOptions options) const {
    options.parallel = text;
    return shardwright::plan(model.loss, options);
  }

  Arrays feeds() const {
    const models::Config& c = model.config;
    Arrays arrays = {{"tokens", random_ids({c.batch, c.seq}, c.vocab, 1)},
                     {"targets", random_ids({c.batch, c.seq}, c.vocab, 2)}};
    arrays["targets"].set(1, -100);
    return arrays;
  }

  std::map<std::string, int> collectives(std::string_view phase) const {
    std::map<std::string, int> counts;
    for (const CollectiveInfo& each : plan.collectives(phase)) ++counts[each.kind];
    return counts;
  }

  models::LanguageModel model;
  Plan plan;
};

std::string random_degrees(const models::Config& config, Dice& dice) {
  const int tp = dice.pick<int>({1, 2, 2, 3, 4});
  const int cp = tp > 2 ? 1 : dice.pick<int>({1, 2, tp == 1 ? 3 : 2});
  const int pp = dice.pick<int>({1, 2});
  return fmt::format(
      "dp={},tp={},sp={},cp={},ep={},pp={},virtual={},schedule={},num_micro_batches={},zero={},"
      "recompute={}",
      tp * cp * pp > 4 ? 1 : dice.pick<int>({1, 2}), tp, dice.pick<int>({0, 1}), cp,
      config.experts == 0 ? 1 : dice.pick<int>({1, 2, 2, 3}), pp,
      pp == 1 ? 1 : dice.pick<int>({1, 2}),
      dice.pick<std::string>({"gpipe", "interleaved", "zero_bubble"}), dice.pick<int>({1, 2, 3}),
      dice.pick<int>({0, 1, 2, 3}), dice.pick<std::string>({"none", "selective", "full"}));
}

TEST(Property, EveryKindOfParallelismCombinesWithTheOthers) {
  const char* const cases = std::getenv("SHARDWRIGHT_CASES");
  for (int seed = 0; seed < (cases == nullptr ? 36 : std::stoi(cases)); ++seed) {
    Dice dice(seed);
    models::Config config = seed % 3 == 0 ? kGpt2 : kLlama;
    config.layers = 4;
    config.seq = dice.pick<int>({3, 4, 7});
    config.experts = seed % 3 == 2 ? 4 : 0;
    config.capacity_factor = 0.8;  // So that tokens are dropped.
    const std::string text = random_degrees(config, dice);
    SCOPED_TRACE(fmt::format("case {}: {}", seed, text));
    const Marked marked(config, text);
    const Verification result = internal::compare_with_one_device(marked.plan, marked.feeds(), 1,
                                                                  internal::make_reference_device);
    EXPECT_TRUE(result.ok) << result.worst << " is off by " << result.error;
  }
}

// Counts for four layers, at sizes that divide.
TEST(Collectives, EachKindOfParallelismHasItsOwn) {
  models::Config config = models::preset("llama-mini");
  const Marked sequence(config, "tp=2,sp=1");
  EXPECT_EQ(sequence.collectives("forward")["reduce_scatter"], 1 + 2 * 4);
  EXPECT_EQ(sequence.collectives("backward")["reduce_scatter"], 1 + 2 * 4);
  // Each matmul's input is gathered again, beside each gradient of a scattered result.
  EXPECT_EQ(sequence.collectives("backward")["all_gather"], 2 * (1 + 2 * 4));
  EXPECT_EQ(Marked(config, "cp=2").collectives("forward")["all_to_all"], 4 * 4);
  const Marked experts(models::preset("moe-mini"), "ep=4");
  EXPECT_EQ(experts.collectives("forward")["all_to_all"], 2 * 4);
  EXPECT_THAT(experts.plan.boxes(experts.model.graph.tensor("blocks.0.mlp.up.weight"), 1),
              ElementsAre(Box{{2, 4}, {0, 256}, {0, 384}}));
}

TEST(Stages, ReplicasEachSendAPartOfALargeActivation) {
  const Graph graph;
  const Tensor x = graph.input("x", {1024, 1024}, DType::kFloat64, std::nullopt);
  const Tensor h = ops::Mul().set_stage(0)(x, graph.parameter("a", random_array({1024}, 1)));
  const Tensor y = ops::Mul().set_stage(1)(h, graph.parameter("b", random_array({1024}, 2)));
  const Plan planned = plan(y.mean(), {.optimizer = optim::SGD{}, .devices = 4});
  EXPECT_LT(cost_of(*internal::PlanAccess::get(planned).data, 0).bytes_sent,
            8 * 1024 * 1024 * 1.01);
  EXPECT_EQ(planned.collectives("forward").at(1).kind, "all_gather");
  EXPECT_TRUE(
      internal::compare_with_one_device(planned, {{"x", random_array({1024, 1024}, 3)}}, 1, {}).ok);
}

class Layouts : public ::testing::TestWithParam<const char*> {};

TEST_P(Layouts, MatchOneDevice) {
  for (const models::Config& config : {kGpt2, kLlama}) {
    const Marked sgd(config, GetParam());
    EXPECT_TRUE(matches_one_device(sgd.plan, sgd.feeds()));
    const Marked adamw(config, GetParam(),
                       {.optimizer = optim::AdamW{},
                        .clip_norm = 0.1,
                        .pipeline_schedule = PipelineSchedule::kGPipe,
                        .fused_attention = false});
    EXPECT_TRUE(matches_one_device(adamw.plan, adamw.feeds()));
  }
}

// The fourth has fewer key heads than ranks, and the last a tied weight across unequal stages.
INSTANTIATE_TEST_SUITE_P(Models, Layouts,
                         ::testing::Values("dp=3,num_micro_batches=2", "dp=7",
                                           "tp=3,recompute=selective", "tp=4",
                                           "tp=2,pp=3,recompute=full",
                                           "dp=2,tp=2,pp=2,num_micro_batches=1", "dp=2,pp=2"));

TEST(Layouts, FusedQkvIsShardedByWholeHeadsOfEach) {
  const Marked marked(kGpt2, "tp=2");
  const Tensor weight = marked.model.graph.tensor("blocks.0.attn.qkv.weight");
  EXPECT_THAT(marked.plan.boxes(weight, 1),
              ElementsAre(Box{{0, 8}, {4, 8}}, Box{{0, 8}, {12, 16}}, Box{{0, 8}, {20, 24}}));
}

TEST(Layouts, TensorParallelismReducesTwiceALayerEachWay) {
  using Counts = std::map<std::string, int>;
  // Both leave their norms' gains unsharded, and GPT-2 also its positions and two biases a layer.
  // The gradient of a norm's bias is a plain sum of what was all-reduced, and needs no broadcast.
  for (const auto& [name, unsharded] :
       {std::pair{"gpt2-mini", 1 + 1 + 4 * 4}, {"llama-mini", 1 + 2 * 4}}) {
    const Marked marked(models::preset(name), "tp=2");
    // The embedding and the loss's three reductions too; and in the backward pass, the head.
    EXPECT_EQ(marked.collectives("forward"), (Counts{{"all_reduce", 2 * 4 + 1 + 3}}))
        << marked.plan;
    EXPECT_EQ(marked.collectives("backward"), (Counts{{"all_reduce", 2 * 4 + 1}})) << marked.plan;
    // The gradient norm, and a broadcast of the gradient of each unsharded weight.
    EXPECT_EQ(marked.collectives("epilogue"), (Counts{{"all_reduce", 1 + unsharded}}))
        << marked.plan;
  }
}

TEST(Layouts, GradientsAreReducedOnceAStepWhateverTheMicroBatches) {
  const Marked marked(models::preset("gpt2-mini"), "dp=2,num_micro_batches=4");
  EXPECT_TRUE(marked.collectives("forward").empty());
  EXPECT_TRUE(marked.collectives("backward").empty());
  int64_t weights = 0;
  for (const Tensor& parameter : marked.model.graph.parameters())
    weights += element_count(parameter.shape());
  // The weights, the loss, and the count of targets.
  EXPECT_EQ(cost_of(*internal::PlanAccess::get(marked.plan).data, 1).bytes_sent,
            weights * 4 + 4 + 8);
}

TEST(Layouts, MatrixFlopsAreThoseOfTheFormulaSharedEvenly) {
  const models::Config c = models::preset("gpt2-mini");
  const int64_t per_token =
      6 * (c.layers * (c.width * (4 * c.width + 2 * c.ffn) + c.seq * c.width) + c.vocab * c.width);
  const Marked marked(c, "dp=2,tp=4");
  for (int rank = 0; rank < 8; ++rank) {
    EXPECT_EQ(cost_of(*internal::PlanAccess::get(marked.plan).data, rank).matrix_flops,
              per_token * c.batch * c.seq / 8);
  }
}

TEST(Layouts, APlanDoesNotGrowWithTheRanks) {
  const auto calls = [](const char* layout) {
    models::Config config = models::preset("llama-mini");
    config.batch = 4096;
    const internal::PlanData data = *internal::PlanAccess::get(Marked(config, layout).plan).data;
    EXPECT_EQ(data.stages[0].programs.size(), 1);
    return data.stages[0].programs[0].calls.size();
  };
  EXPECT_EQ(calls("dp=2,tp=2"), calls("dp=1024,tp=2"));
}

TEST(Layouts, MixedPrecisionKeepsWeightsAndGradientsWideAndStaysClose) {
  for (const models::Config& config : {kGpt2, kLlama}) {
    const Marked wide(config, "dp=1");
    const Marked mixed(config, "dp=2,tp=2,pp=2",
                       {.optimizer = optim::SGD{}, .precision = Precision::kBf16Mixed});
    const FirstStep expected(wide.plan, wide.feeds());
    const FirstStep step(mixed.plan, mixed.feeds());
    EXPECT_NE(step.loss(), expected.loss());
    EXPECT_NEAR(step.loss(), expected.loss(), 2e-3);
    EXPECT_NEAR(step.grad_norm(), expected.grad_norm(), 0.02 * expected.grad_norm());
    for (const auto& [name, gradient] : step.gradients)
      EXPECT_EQ(gradient.dtype(), DType::kFloat32) << name;
    for (const internal::Transfer& transfer :
         internal::PlanAccess::get(mixed.plan).data->transfers) {
      const bool in_loop = transfer.phase == internal::Phase::kForward ||
                           transfer.phase == internal::Phase::kBackward;
      if (in_loop && transfer.from_stage != transfer.to_stage) {
        EXPECT_EQ(transfer.dtype, DType::kBFloat16) << transfer.name;
      }
    }
  }
}

}  // namespace
}  // namespace shardwright::testing
