// Optimizer state in bfloat16, by stochastic rounding.
#include <fmt/format.h>

#include "core/base/random.h"
#include "core/optim/definition.h"
#include "tests/arrays.h"
#include "tests/parallel/plan_access.h"

namespace shardwright::testing {
namespace {

using internal::PortKind;

// An update of ordinary ops, which is written by another node than the built-in ones are.
optim::Optimizer running_mean() {
  [[maybe_unused]] static const bool is_registered = [] {
    const auto update = [](const internal::UpdateOperands& u) -> internal::UpdateResults {
      const Tensor mean = u.state.at("mean") * 0.9 + u.gradient * 0.1;
      return {u.parameter - mean * u.scalars.at("rate"), {{"mean", mean}}};
    };
    internal::register_optimizer(
        {.name = "running_mean", .title = "RunningMean", .state = {{"mean"}}, .update = update});
    return true;
  }();
  return {"running_mean", 0.1};
}

// The gradient of "w" is the sum of the rows of "x". They are whole numbers, so it is exact.
struct ExactGradient {
  static constexpr uint64_t kSeed = 7;

  ExactGradient(int64_t rows, int64_t columns)
      : graph(kSeed),
        product(graph.input("x", {4, rows, columns}) *
                graph.parameter("w", {rows, columns}, init::normal(1))),
        loss(product.sum()),
        feeds{{"x", random_ids({4, rows, columns}, 100, 1).cast(DType::kFloat32)}} {}

  Graph graph;
  Tensor product;
  Tensor loss;
  Arrays feeds;
};

Arrays state_after(const Plan& plan, const Arrays& feeds, int steps,
                   const internal::DeviceFactory& device = internal::make_reference_device) {
  internal::LocalJob job(plan, device);
  for (int step = 0; step < steps; ++step) job.run(feeds);
  Arrays all = job.read(PortKind::kState);
  all.merge(job.read(PortKind::kParameter));
  return all;
}

TEST(OptimizerDtype, TheStateIsRoundedByPhiloxOfItsNameTheStepAndThePlace) {
  const ExactGradient model(5, 37);
  const optim::SGD sgd{.lr = 0.01, .momentum = 0.5};
  internal::LocalJob job(plan(model.loss, {.optimizer = sgd, .optimizer_dtype = DType::kBFloat16}));
  const uint64_t key = internal::random_key(ExactGradient::kSeed, "w:momentum_buffer");
  std::vector<double> expected(size_t{5} * 37);
  for (int step = 1; step <= 3; ++step) {
    job.run(model.feeds);
    const Array gradient = job.read(PortKind::kGradient).at("w");
    for (int64_t i = 0; i < gradient.size(); ++i) {
      // The two neighbours in bfloat16, and how far the exact value is from the lower.
      const double exact = expected[i] * 0.5 + gradient.get(i);
      const double unit = std::exp2(std::floor(std::log2(exact)) - 7);
      const double lower = std::floor(exact / unit) * unit;
      const double draw = (internal::philox(key, step, i / 4)[i % 4] % 65536) / 65536.0;
      expected[i] = (exact - lower) / unit + draw >= 1 ? lower + unit : lower;
    }
    const Array state = job.read(PortKind::kState).at("w:momentum_buffer");
    EXPECT_EQ(state.dtype(), DType::kBFloat16);
    EXPECT_EQ(state.values(), expected) << step;
  }
}

// Rounded to the nearest, a second moment would never feel a decay of 0.999.
TEST(OptimizerDtype, ASlowDecayIsKeptOnAverage) {
  constexpr int kSteps = 100;
  const Graph graph;
  const Tensor loss = (graph.parameter("w", {64, 64}, init::zeros()) * graph.input("x", {1})).sum();
  internal::LocalJob job(
      plan(loss, {.optimizer = optim::AdamW{}, .optimizer_dtype = DType::kBFloat16}));
  job.run({{"x", filled({1}, 1)}});
  for (int step = 0; step < kSteps; ++step) job.run({{"x", filled({1}, 0)}});
  const std::vector<double> moments = job.read(PortKind::kState).at("w:exp_avg_sq").values();
  const double mean = std::accumulate(moments.begin(), moments.end(), 0.0) / (64 * 64);
  // Each of 101 roundings errs by under 0.4% in deviation, and the mean is of 4,096.
  EXPECT_NEAR(mean / (0.001 * std::pow(0.999, kSteps)), 1, 4 * 0.004 * std::sqrt(101.0) / 64);
}

TEST(OptimizerDtype, EveryLayoutHasTheSameBits) {
  for (const optim::Optimizer& optimizer :
       {optim::Optimizer(optim::AdamW{}), optim::Optimizer(optim::SGD{.momentum = 0.9}),
        running_mean()}) {
    const ExactGradient model(7, 13);
    PlanOptions options{.optimizer = optimizer, .optimizer_dtype = DType::kBFloat16};
    const Arrays expected = state_after(plan(model.loss, options), model.feeds, 4);
    options.devices = 6;
    model.product.primitive().shard({{2, 1, 3}, {1, 3}});
    for (const int zero : {0, 1, 3}) {
      options.zero = zero;
      options.num_micro_batches = zero == 1 ? 2 : 1;
      EXPECT_TRUE(state_after(plan(model.loss, options), model.feeds, 4) == expected)
          << optimizer.name << " at zero=" << zero;
    }
  }
}

TEST(OptimizerDtype, CompiledShardsHaveTheBitsOfOneDevice) {
  const ExactGradient model(7, 101);
  PlanOptions options{.optimizer = optim::AdamW{}, .optimizer_dtype = DType::kBFloat16};
  const Arrays expected = state_after(plan(model.loss, options), model.feeds, 3, {});
  options.devices = 3;
  model.product.primitive().shard({{1, 1, 3}, {1, 3}});
  EXPECT_TRUE(state_after(plan(model.loss, options), model.feeds, 3, {}) == expected);
}

TEST(OptimizerDtype, AStepThatIsNotFiniteChangesNothing) {
  const ExactGradient model(3, 5);
  internal::LocalJob job(
      plan(model.loss, {.optimizer = optim::AdamW{}, .optimizer_dtype = DType::kBFloat16}),
      internal::make_reference_device);
  job.run(model.feeds);
  const Arrays before = job.read(PortKind::kState);
  job.run({{"x", filled({4, 3, 5}, NAN)}});
  EXPECT_TRUE(job.read(PortKind::kState) == before);
}

TEST(OptimizerDtype, AGpuStillUpdatesEqualParametersInOneLaunch) {
  const Graph graph;
  Tensor sum = graph.input("x", {8, 64});
  for (int i = 0; i < 4; ++i)
    sum = ops::tanh(sum + graph.parameter(fmt::format("b{}", i), {64}, init::normal(1)));
  const auto calls_with = [&](DType dtype) {
    const PlanOptions options{
        .optimizer = optim::AdamW{}, .device = DeviceKind::kCuda, .optimizer_dtype = dtype};
    return data_of(plan(sum.sum(), options)).program_of(0).calls.size();
  };
  EXPECT_EQ(calls_with(DType::kBFloat16), calls_with(DType::kFloat32));
  EXPECT_THAT([&] { calls_with(DType::kFloat16); },
              refuses<ValueError>("optimizer_dtype", "not float16"));
}

}  // namespace
}  // namespace shardwright::testing
