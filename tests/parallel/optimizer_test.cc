// An optimizer that only this test declares. Its update has many nodes, among them matmuls, a sum
// over the whole parameter and a bare view, and the planner knows nothing of it but its
// declaration.
#include <fmt/format.h>

#include "core/optim/definition.h"
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

constexpr double kOrthogonalRate = 0.05;
constexpr double kOrthogonalPull = 0.25;

// Momentum, one Newton-Schulz step for a matrix, and a pull towards the last step's rows reversed.
internal::UpdateResults orthogonal_update(const internal::UpdateOperands& u) {
  const Tensor velocity = u.state.at("velocity") * 0.5 + u.gradient * u.scalars.at("clip");
  Tensor x = velocity / ops::sqrt(ops::square(velocity).sum());
  if (x.ndim() == 2) x = x * 1.5 - ops::matmul(ops::matmul(x, ops::transpose(x, {1, 0})), x) * 0.5;
  const Tensor pull = u.state.at("reversed") * std::get<double>(u.settings.at("pull"));
  return {u.parameter - (x + pull) * u.scalars.at("rate"),
          {{"velocity", velocity}, {"reversed", ops::flip(u.parameter, {0})}}};
}

optim::Optimizer orthogonal(std::vector<optim::Group> groups = {}) {
  [[maybe_unused]] static const bool is_registered = [] {
    internal::register_optimizer({.name = "orthogonal",
                                  .title = "Orthogonal",
                                  .hyperparameters = {{"pull", kOrthogonalPull}},
                                  .state = {{"velocity"}, {"reversed"}},
                                  .update = orthogonal_update});
    return true;
  }();
  return {"orthogonal", kOrthogonalRate, {}, std::move(groups)};
}

// The same update in loops, for one matrix.
struct OrthogonalByHand {
  void step(const std::vector<double>& gradient, size_t columns) {
    const size_t rows = weight.size() / columns;
    velocity.resize(weight.size());
    reversed.resize(weight.size());
    double squares = 0;
    for (size_t i = 0; i < weight.size(); ++i) {
      velocity[i] = velocity[i] * 0.5 + gradient[i];
      squares += velocity[i] * velocity[i];
    }
    const auto x = [&](size_t r, size_t c) {
      return velocity[r * columns + c] / std::sqrt(squares);
    };
    const std::vector<double> old = weight;
    for (size_t i = 0; i < weight.size(); ++i) {
      const size_t r = i / columns;
      const size_t c = i % columns;
      double cubed = 0;
      for (size_t k = 0; k < weight.size(); ++k)
        cubed += x(r, k % columns) * x(k / columns, k % columns) * x(k / columns, c);
      weight[i] -= kOrthogonalRate * (1.5 * x(r, c) - 0.5 * cubed + kOrthogonalPull * reversed[i]);
      reversed[i] = old[(rows - 1 - r) * columns + c];
    }
  }

  std::vector<double> weight;
  std::vector<double> velocity = {};
  std::vector<double> reversed = {};
};

struct TwoLayers {
  explicit TwoLayers(DType dtype = DType::kFloat64)
      : up(graph.parameter("up", {8, 12}, dtype, init::normal(0.4))),
        hidden(ops::matmul(graph.input("x", {16, 8}, dtype), up)),
        feeds{{"x", random_array({16, 8}, 1, dtype)}} {
    const Tensor bias = graph.parameter("bias", {12}, dtype, init::normal(0.4));
    const Tensor down = graph.parameter("down", {12, 5}, dtype, init::normal(0.4));
    loss = ops::square(ops::matmul(ops::tanh(hidden + bias), down)).mean();
  }

  Graph graph;
  Tensor up;
  Tensor hidden;
  Tensor loss;
  Arrays feeds;
};

// By name, how many elements of each state tensor the first rank holds.
std::map<std::string, int64_t> state_elements(const Plan& plan) {
  std::map<std::string, int64_t> counts;
  for (const internal::Port& port : internal::PlanAccess::get(plan).data->stages[0].ports) {
    if (port.kind == internal::PortKind::kState)
      counts[port.name] = element_count(internal::local_shape(port.layout, {}));
  }
  return counts;
}

TEST(DeclaredOptimizer, ComputesItsFunctionInPlaceAndSkipsAStepThatIsNotFinite) {
  const TwoLayers model;
  internal::LocalJob job(plan(model.loss, {.optimizer = orthogonal()}));
  OrthogonalByHand expected{job.read(internal::PortKind::kParameter).at("up").values()};
  for (int step = 0; step < 3; ++step) {
    job.run(model.feeds);
    expected.step(job.read(internal::PortKind::kGradient).at("up").values(), 12);
    job.run({{"x", filled({16, 8}, NAN)}});
    EXPECT_THAT(job.read(internal::PortKind::kParameter).at("up").values(),
                ::testing::Pointwise(::testing::DoubleNear(1e-13), expected.weight));
  }
}

TEST(DeclaredOptimizer, TrainsTheSameAtEveryZeroLevel) {
  for (const int tp : {1, 2}) {
    const TwoLayers model;
    if (tp > 1) model.hidden.primitive().shard({{4 / tp, 1}, {1, tp}});
    for (const int zero : {0, 1, 2, 3}) {
      for (const int micro_batches : {1, 2}) {
        SCOPED_TRACE(fmt::format("tp={} zero={} micro-batches={}", tp, zero, micro_batches));
        const Plan step = plan(model.loss, {.optimizer = orthogonal(),
                                            .clip_norm = 0.5,
                                            .devices = 4,
                                            .num_micro_batches = micro_batches,
                                            .zero = zero});
        EXPECT_TRUE(matches_one_device(step, model.feeds));
        EXPECT_EQ(state_elements(step).at("up:velocity"), 8 * 12 / (zero > 0 ? 4 : tp));
      }
    }
  }
}

TEST(DeclaredOptimizer, KeepsTheBf16WeightCacheFresh) {
  const TwoLayers model(DType::kFloat32);
  PlanOptions options{.devices = 2, .num_micro_batches = 2, .precision = Precision::kBf16Mixed};
  const Plan forward = plan(model.loss, options);
  options.optimizer = orthogonal();
  options.zero = 3;
  const Plan step = plan(model.loss, options);
  EXPECT_EQ(std::ranges::count(internal::PlanAccess::get(step).data->stages[0].ports,
                               internal::PortKind::kWeightCache, &internal::Port::kind),
            2);
  FirstStep trained(step, model.feeds);
  internal::LocalJob casting(forward, internal::make_reference_device);
  casting.write(trained.job.read(internal::PortKind::kParameter));
  const auto next_loss = [&](internal::LocalJob& job) {
    job.run(model.feeds);
    return job.read(internal::PortKind::kOutput).at(internal::output_name(0)).get(0);
  };
  EXPECT_FLOAT_EQ(next_loss(trained.job), next_loss(casting));
}

TEST(DeclaredOptimizer, StartsFromWhatTheGraphWroteToTheParameter) {
  const TwoLayers model;
  ops::assign(model.up, model.up * 2);
  internal::LocalJob job(plan(model.loss, {.optimizer = orthogonal(), .devices = 2, .zero = 1}),
                         internal::make_reference_device);
  OrthogonalByHand expected{job.read(internal::PortKind::kParameter).at("up").values()};
  for (int step = 0; step < 2; ++step) {
    job.run(model.feeds);
    for (double& each : expected.weight) each *= 2;
    expected.step(job.read(internal::PortKind::kGradient).at("up").values(), 12);
  }
  EXPECT_THAT(job.read(internal::PortKind::kParameter).at("up").values(),
              ::testing::Pointwise(::testing::DoubleNear(1e-13), expected.weight));
}

TEST(DeclaredOptimizer, IsChosenForEachGroup) {
  const TwoLayers model;
  const Plan step =
      plan(model.loss, {.optimizer = orthogonal({{.params = "bias", .lr = 2, .optimizer = "sgd"},
                                                 {.params = "down", .optimizer = "adamw"}})});
  EXPECT_THAT(
      state_elements(step),
      ::testing::ElementsAre(::testing::Key("down:exp_avg"), ::testing::Key("down:exp_avg_sq"),
                             ::testing::Key("up:reversed"), ::testing::Key("up:velocity")));
  internal::LocalJob job(step, internal::make_reference_device);
  const double before = job.read(internal::PortKind::kParameter).at("bias").get(0);
  job.run(model.feeds);
  EXPECT_DOUBLE_EQ(job.read(internal::PortKind::kParameter).at("bias").get(0),
                   before - 2 * job.read(internal::PortKind::kGradient).at("bias").get(0));
}

TEST(DeclaredOptimizer, ChecksSettingsAgainstItsDeclaration) {
  const auto with = [](const optim::Group& group) {
    return [group] { optim::check(orthogonal({group})); };
  };
  EXPECT_THAT(with({.params = "up", .eps = 1}), refuses<ValueError>("\"up\"", "no eps", "pull"));
  EXPECT_THAT(with({.params = "up", .settings = {{"pull", -1.0}}}),
              refuses<ValueError>("pull", "at least 0"));
  EXPECT_THAT(with({.params = "up", .settings = {{"pull", true}}}),
              refuses<ValueError>("pull", "a float"));
  EXPECT_THAT(with({.params = "up", .optimizer = "adam"}),
              refuses<ValueError>("\"adam\"", "adamw"));
}

}  // namespace
}  // namespace shardwright::testing
