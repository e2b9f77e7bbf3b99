// The ways in which spreading a job has changed its numbers in other systems.
#include <cmath>
#include <numbers>

#include "core/base/random.h"
#include "parallel/search/search.h"
#include "tests/arrays.h"
#include "tests/parallel/unlike_devices.h"

namespace shardwright::testing {
namespace {

using ::testing::DoubleEq;
using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Pointwise;

constexpr DType kF64 = DType::kFloat64;
const optim::SGD kSgd{0.1};

TEST(WrongNumbers, ABiasIsAddedOnce) {
  for (int ways : {2, 4}) {
    const Graph graph;
    const Tensor x = graph.input("x", {2, 4}, kF64);
    const Tensor product =
        ops::MatMul().shard({{1, ways}, {ways, 1}})(x, graph.parameter("w", filled({4, 3}, 1)));
    const Tensor y = product + graph.parameter("b", Array(kF64, {3}, {10, 20, 30}));
    const FirstStep step(plan({y.sum(), y}, {.optimizer = kSgd, .devices = ways}),
                         {{"x", filled({2, 4}, 1)}});
    EXPECT_THAT(step.output(1).values(), ElementsAre(14, 24, 34, 14, 24, 34));
    EXPECT_THAT(step.gradients.at("b").values(), ElementsAre(2, 2, 2));
  }
}

TEST(WrongNumbers, AnAddendMeetsAPartialSumOnce) {
  const Graph graph;
  const Tensor total = ops::ReduceSum({0}).shard({{4, 1}})(graph.input("x", {4, 2}, kF64));
  const Plan spread = plan((total + 100) * 2, {.devices = 4});
  EXPECT_THAT(FirstStep(spread, {{"x", counting({4, 2})}}).output().values(),
              ElementsAre(224, 232));
  EXPECT_EQ(spread.collectives("forward").size(), 1);
}

TEST(WrongNumbers, TheClippingNormSpansStages) {
  const Graph graph;
  const Tensor first = ops::Mul().set_stage(0)(graph.parameter("a", filled({1}, 1)), 3);
  const Tensor second = ops::Mul().set_stage(1)(graph.parameter("b", filled({1}, 1)), 4);
  FirstStep step(
      plan((first + second).sum(), {.optimizer = optim::SGD{1}, .clip_norm = 1, .devices = 4}), {});
  EXPECT_THAT(step.grad_norm(), DoubleEq(5));
  const Arrays weights = step.job.read(internal::PortKind::kParameter);
  EXPECT_THAT(weights.at("a").get(0), DoubleNear(1 - 0.6, 1e-6));
  EXPECT_THAT(weights.at("b").get(0), DoubleNear(1 - 0.8, 1e-6));
}

TEST(WrongNumbers, TheClippingNormCountsReplicasOnce) {
  const Graph graph;
  const Tensor sharding = ops::Mul().shard({{4}})(graph.parameter("cut", filled({4}, 1)), 2);
  const Tensor loss = sharding.sum() + (graph.parameter("whole", filled({1}, 1)) * 3).sum();
  EXPECT_THAT(FirstStep(plan(loss, {.optimizer = kSgd, .devices = 4}), {}).grad_norm(),
              DoubleEq(5));
}

// Three sequences of seven tokens and two classes. A token's loss is `loss` when its first logit is
// 0 and its second log(exp(loss) - 1).
FirstStep run_token_losses(const std::vector<std::pair<int, double>>& sequences, int devices,
                           int micro_batches) {
  const Graph graph;
  const Tensor logits =
      graph.input("logits", {3, 7, 2}, kF64) * graph.parameter("scale", filled({}, 1));
  const Tensor loss = ops::cross_entropy(logits, graph.input("targets", {3, 7}, DType::kInt32));
  Arrays feeds = {{"logits", filled({3, 7, 2}, 0)},
                  {"targets", filled({3, 7}, -100).cast(DType::kInt32)}};
  for (int64_t row = 0; row < 3; ++row) {
    for (int token = 0; token < sequences[row].first; ++token) {
      feeds["targets"].set(row * 7 + token, 0);
      feeds["logits"].set((row * 7 + token) * 2 + 1, std::log(std::expm1(sequences[row].second)));
    }
  }
  return {plan(loss, {.optimizer = optim::AdamW{},
                      .clip_norm = 1,
                      .devices = devices,
                      .num_micro_batches = micro_batches}),
          feeds};
}

TEST(WrongNumbers, ALossIsNoMeanOfMeans) {
  for (const auto& [devices, micro_batches] : {std::pair{1, 3}, {3, 1}, {2, 2}}) {
    EXPECT_THAT(run_token_losses({{1, 4}, {7, 2}, {0, 0}}, devices, micro_batches).loss(),
                DoubleNear(2.25, 1e-12));
    FirstStep empty = run_token_losses({{0, 0}, {0, 0}, {0, 0}}, devices, micro_batches);
    EXPECT_EQ(empty.loss(), 0);
    EXPECT_THAT(empty.job.read(internal::PortKind::kParameter).at("scale").get(0),
                DoubleNear(1, 1e-4));
  }
}

struct SmallMlp {
  explicit SmallMlp(int stages, double dropout = 0) {
    const Tensor up = ops::MatMul().set_stage(0)(graph.input("x", {16, 4}, kF64),
                                                 graph.parameter("w1", random_array({4, 6}, 1)));
    const Tensor hidden =
        ops::dropout(ops::gelu(up + graph.parameter("b", random_array({6}, 2))), dropout);
    loss = ops::square(ops::MatMul().set_stage(stages - 1)(
                           hidden, graph.parameter("w2", random_array({6, 3}, 3))))
               .mean();
  }

  Graph graph;
  Tensor loss;
  Arrays feeds = {{"x", random_array({16, 4}, 4)}};
};

TEST(WrongNumbers, TheGradientsScaleIsNotThePipelines) {
  const SmallMlp single(1);
  FirstStep expected(plan(single.loss, {.optimizer = kSgd}), single.feeds);
  for (int stages : {1, 2}) {
    for (int micro_batches : {1, 4, 8, 16}) {
      const SmallMlp mlp(stages);
      FirstStep step(
          plan(mlp.loss,
               {.optimizer = kSgd, .devices = stages, .num_micro_batches = micro_batches}),
          mlp.feeds);
      EXPECT_THAT(step.grad_norm(), DoubleNear(expected.grad_norm(), 1e-12));
      for (const auto& [name, weight] : expected.job.read(internal::PortKind::kParameter)) {
        EXPECT_THAT(step.job.read(internal::PortKind::kParameter).at(name).values(),
                    Pointwise(DoubleNear(1e-12), weight.values()));
      }
    }
  }
}

TEST(WrongNumbers, RecomputeKeepsTheDropoutMask) {
  const SmallMlp mlp(1, 0.3);
  const PlanOptions options{.optimizer = kSgd, .devices = 2, .num_micro_batches = 2};
  const FirstStep kept(plan(mlp.loss, options), mlp.feeds);
  for (const Primitive& primitive : mlp.graph.primitives()) primitive.recompute();
  const FirstStep recomputed(plan(mlp.loss, options), mlp.feeds);
  EXPECT_EQ(recomputed.gradients, kept.gradients);
  EXPECT_GT(recomputed.stats[0].matrix_flops, kept.stats[0].matrix_flops);
}

// The first weights, and two layers' masks in two steps, from the compiled kernels.
std::vector<Array> random_bits(const Sharding& sharding, int devices) {
  const Graph graph(7);
  const Tensor w = graph.parameter("w", {6, 10}, init::normal(1));
  w.primitive().shard({sharding});
  const Tensor ones = graph.input("x", {6, 10});
  const Tensor first = ops::Dropout(0.5).shard({sharding})(ones);
  const Tensor second = ops::Dropout(0.5).shard({sharding})(ones);
  internal::LocalJob job(plan({w.sum(), first, second}, {.optimizer = kSgd, .devices = devices}));
  std::vector<Array> bits = {job.read(internal::PortKind::kParameter).at("w")};
  for (int step = 0; step < 2; ++step) {
    job.run({{"x", filled({6, 10}, 1)}});
    for (size_t i : {1, 2})
      bits.push_back(job.read(internal::PortKind::kOutput).at(internal::output_name(i)));
  }
  return bits;
}

TEST(WrongNumbers, RandomNumbersDoNotDependOnTheLayout) {
  const std::vector<Array> expected = random_bits({1, 1}, 1);
  for (int devices = 2; devices <= 4; ++devices) {
    EXPECT_EQ(random_bits({devices, 1}, devices), expected);
    EXPECT_EQ(random_bits({1, devices}, devices), expected);
  }
  EXPECT_NE(expected[1], expected[2]) << "by layer";
  EXPECT_NE(expected[1], expected[3]) << "by step";
  EXPECT_NE(expected[1].slice({{0, 1}, {0, 10}}), expected[1].slice({{1, 2}, {0, 10}}))
      << "by sample";
}

TEST(WrongNumbers, UnevenAndEmptyShardsAverageRight) {
  for (const auto& [shape, devices] : {std::pair{Shape{5, 2}, 2}, {Shape{1, 10}, 4}}) {
    const Graph graph;
    const Tensor mean =
        ops::ReduceMean().shard({{devices, 1}})(graph.parameter("w", counting(shape, 1)));
    const FirstStep step(plan(mean, {.optimizer = kSgd, .devices = devices}), {});
    EXPECT_THAT(step.loss(), DoubleEq(5.5));
    EXPECT_THAT(step.gradients.at("w").values(), Each(DoubleEq(0.1)));
  }
}

TEST(WrongNumbers, AnEmptyShardLosesEveryComparisonInANarrowType) {
  using enum DType;
  for (const DType dtype : {kBool, kInt8, kUInt8, kInt16, kUInt16}) {
    SCOPED_TRACE(to_string(dtype));
    const Graph graph;
    const Tensor x = graph.input("x", {2, 2}, dtype);
    const std::vector<Tensor> outputs = {x.max({0}), x.min({0}), x.argmax(0), x.argmin(0)};
    const int64_t low = dtype == kBool ? 0 : -5;
    const Array rows = Array::of<int64_t>({2, 2}, {low, 100, low, 100}).cast(dtype);
    const Array row = rows.slice({{0, 1}, {0, 2}});
    for (const auto& [devices, micro_batches] : {std::pair{3, 1}, {1, 3}, {2, 2}}) {
      const FirstStep step(plan(outputs, {.devices = devices, .num_micro_batches = micro_batches}),
                           {{"x", rows}});
      for (size_t i : {0, 1}) EXPECT_EQ(step.output(i).values(), row.values());
      for (size_t i : {2, 3}) EXPECT_THAT(step.output(i).values(), Each(0));
    }
  }
}

// The first column's two halves sum to 4 and -2, and the second's to 2 and 0.
TEST(WrongNumbers, ASumIsFinishedBeforeItMeetsZeroOrInfinity) {
  const Graph graph;
  const Tensor x = graph.input("x", {4, 2}, kF64);
  const Tensor zeros = graph.input("zeros", {2}, kF64, std::nullopt);
  const Arrays feeds = {{"x", Array(kF64, {4, 2}, {3, 1, 1, 1, -1, 0, -1, 0})},
                        {"zeros", filled({2}, 0)}};
  const std::vector<Tensor> outputs = {
      x.sum({0}) / zeros,       x.sum({0}) / 0,
      x.sum({0}) * (1 / zeros), (1 / zeros) * x.sum({0}),
      x.sum({0}) * INFINITY,    x.sum({0}) / graph.full({2}, 0, kF64),
      x.sum({0}) * 1e308,       x.sum({0}) / ops::maximum(zeros, 0)};
  for (const auto& [devices, micro_batches] : {std::pair{2, 1}, {1, 2}, {3, 2}}) {
    const FirstStep step(plan(outputs, {.devices = devices, .num_micro_batches = micro_batches}),
                         feeds);
    for (size_t i = 0; i < outputs.size(); ++i)
      EXPECT_THAT(step.output(i).values(), Each(INFINITY)) << i;
  }
}

// The halves sum to 100 and -99, and float16 ends at 65504.
TEST(WrongNumbers, ASumInFloat16IsFinishedBeforeItIsMagnified) {
  const Graph graph;
  const Tensor x = graph.input("x", {2}, DType::kFloat16);
  const FirstStep step(plan(x.sum() * 1000, {.devices = 2}),
                       {{"x", Array(DType::kFloat16, {2}, {100, -99})}});
  EXPECT_EQ(step.output().get(0), 1000);
}

TEST(WrongNumbers, SumsThatAreSafelyScaledShareOneAllReduce) {
  const Graph graph;
  const Tensor x = graph.input("x", {4}, kF64);
  const Tensor count = graph.input("count", {}, DType::kInt32);
  const Plan spread = plan(x.sum() / ops::maximum(count, 1).astype(kF64) + x.mean() * 3 +
                               ops::square(x).sum() * (count > 0),
                           {.devices = 2});
  EXPECT_EQ(spread.collectives("forward").size(), 1);
  EXPECT_EQ(
      FirstStep(spread, {{"x", counting({4})}, {"count", Array(DType::kInt32, {}, {2})}}).loss(),
      3 + 4.5 + 14);
}

// In int8, 100 + 100 is -56.
TEST(WrongNumbers, AnIntegerSumWrapsBeforeItIsWidened) {
  const Graph graph;
  const Tensor a = graph.input("a", {8, 2}, DType::kInt8, std::nullopt);
  const Tensor b = graph.input("b", {2, 1}, DType::kInt8, std::nullopt);
  const Tensor product = ops::MatMul().shard({{1, 2}, {2, 1}})(a, b);
  const Arrays feeds = {{"a", filled({8, 2}, 100).cast(DType::kInt8)},
                        {"b", filled({2, 1}, 1).cast(DType::kInt8)}};
  EXPECT_EQ(FirstStep(plan(product.sum(), {.devices = 2}), feeds).loss(), 8 * -56);
}

TEST(WrongNumbers, TheSearchPlansGroupedConvolutions) {
  for (const auto& [channels, outputs, groups, devices] :
       {std::array{6, 12, 3, 2}, {8, 16, 4, 8}, {8, 8, 8, 2}}) {
    const Graph graph;
    const Tensor image = ops::Conv()(graph.input("x", {8, 3, 8, 8}),
                                     graph.parameter("w1", {channels, 3, 1, 1}, init::normal(1)));
    const Tensor y = ops::Conv({}, groups)(
        image, graph.parameter("w2", {outputs, channels / groups, 3, 3}, init::normal(0.1)),
        graph.parameter("b", {outputs}, init::normal(1)));
    const Plan found = internal::search_plan(internal::request_for(
        {ops::square(y).mean()}, {.optimizer = kSgd, .devices = devices, .mode = Mode::kAuto}));
    const Arrays feeds = {{"x", random_array({8, 3, 8, 8}, 1, DType::kFloat32)}};
    EXPECT_TRUE(
        internal::compare_with_one_device(found, feeds, 1, internal::make_reference_device).ok);
  }
}

TEST(WrongNumbers, ReplicasThatRepeatTheirWorkStayIdentical) {
  for (const bool repeats : {true, false}) {
    const Graph graph;
    const Tensor x = graph.input("x", {8, 4}, kF64, repeats ? std::nullopt : std::optional(0));
    const Tensor hidden = ops::tanh(ops::matmul(x, graph.parameter("w", random_array({4, 3}, 1))));
    ops::assign_add(graph.buffer("total", filled({3}, 0)), hidden.sum({0}));
    const optim::AdamW adamw{.lr = lr::cosine(0.1, 5)};
    const Plan spread =
        plan(ops::square(hidden).mean(), {.optimizer = adamw, .clip_norm = 0.01, .devices = 4});
    EXPECT_TRUE(keeps_replicas_identical(spread, {{"x", random_array({8, 4}, 2)}}));
    // The gradient, the buffer and the norm are broadcast, unless they come from all-reduces.
    EXPECT_EQ(spread.collectives("epilogue").size(), repeats ? 3 : 0) << spread;
  }
}

// Replicas each draw their first values, so the log and the cos in this are not the C library's.
TEST(WrongNumbers, NormalNumbersAreBoxMullers) {
  for (uint64_t element = 0; element < 20000; ++element) {
    const std::array<uint32_t, 4> words = internal::philox(5, 0, element);
    const double radius = std::sqrt(-2 * std::log((words[0] + 1.0) * 0x1p-32));
    ASSERT_NEAR(internal::random_normal(5, 0, element),
                radius * std::cos(2 * std::numbers::pi * words[1] * 0x1p-32), 2e-15 * radius);
  }
}

TEST(WrongNumbers, NoPaddingLeaksIntoTheSoftmax) {
  for (int ways : {2, 4}) {
    const auto loss_plan = [ways](const Array& logits, double scale) {
      const Graph graph;
      const Tensor targets = graph.input("targets", {3}, DType::kInt32);
      const Tensor loss = ops::CrossEntropy().shard({{1, ways}, {1}})(
          graph.parameter("logits", logits) * scale, targets);
      return plan(loss, {.optimizer = kSgd, .devices = ways});
    };
    const Arrays feeds = {{"targets", Array(DType::kInt32, {3}, {0, 5, 10})}};
    FirstStep zeros(loss_plan(filled({3, 11}, 0), 1), feeds);
    EXPECT_THAT(zeros.loss(), DoubleEq(std::log(11.0)));
    EXPECT_EQ(zeros.job.read(internal::PortKind::kParameter).at("logits").shape(), (Shape{3, 11}));
    // The largest logit of each row leads the target's by 10, 5 and 0, and the rest vanish.
    EXPECT_THAT(FirstStep(loss_plan(counting({3, 11}), 1000), feeds).loss(), DoubleEq(5000));
  }
}

TEST(WrongNumbers, AStepWithGradientsThatAreNotFiniteChangesNothing) {
  const SmallMlp mlp(2);
  FirstStep step(plan(mlp.loss, {.optimizer = optim::AdamW{}, .devices = 2}),
                 {{"x", filled({16, 4}, NAN)}});
  EXPECT_TRUE(std::isnan(step.loss()));
  EXPECT_EQ(step.job.read(internal::PortKind::kParameter).at("w2"), random_array({6, 3}, 3));
}

}  // namespace
}  // namespace shardwright::testing
