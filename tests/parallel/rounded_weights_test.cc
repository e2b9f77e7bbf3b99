// Under mixed precision, the update keeps each weight's bfloat16 copy.
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using internal::PortKind;

int copies_in(const Plan& plan) {
  const std::vector<internal::Port>& ports = internal::PlanAccess::get(plan).data->stages[0].ports;
  return static_cast<int>(std::ranges::count_if(
      ports, [](const internal::Port& port) { return port.kind == PortKind::kWeightCache; }));
}

Tensor loss_of(const Graph& graph, int64_t rows) {
  Tensor x = graph.input("x", {rows, 16});
  for (const char* name : {"first", "second"})
    x = ops::tanh(ops::matmul(x, graph.parameter(name, {16, 16}, init::normal(0.3))));
  return ops::square(x).mean();
}

double next_loss(internal::LocalJob& job, const Arrays& feeds, bool update = true) {
  job.run(feeds, update);
  return job.read(PortKind::kOutput).at(internal::output_name(0)).get(0);
}

// A forward plan has no copies, and rounds the weights that it is given in each run.
TEST(WeightCache, FollowEveryUpdateAndEveryWrite) {
  const Graph graph;
  const Tensor loss = loss_of(graph, 64);
  const Arrays feeds = {{"x", random_array({64, 16}, 1, DType::kFloat32)}};
  const Arrays poisoned = {{"x", filled({64, 16}, NAN)}};
  for (const optim::Optimizer& optimizer :
       {optim::Optimizer(optim::AdamW{.lr = 0.05}), optim::Optimizer(optim::SGD{.lr = 1}),
        optim::Optimizer(optim::SGD{.lr = 1, .momentum = 0.9})}) {
    for (const int zero : {0, 3}) {
      PlanOptions options{.devices = 2, .num_micro_batches = 2, .precision = Precision::kBf16Mixed};
      internal::LocalJob forward(plan(loss, options), internal::make_reference_device);
      options.optimizer = optimizer;
      options.zero = zero;
      const Plan step = plan(loss, options);
      EXPECT_EQ(copies_in(step), 2);
      internal::LocalJob job(step, internal::make_reference_device);
      double last = 0;
      const auto expect_fresh = [&] {
        forward.write(job.read(PortKind::kParameter));
        const double now = next_loss(job, feeds);
        EXPECT_FLOAT_EQ(now, next_loss(forward, feeds));
        EXPECT_GT(std::abs(now - std::exchange(last, now)), 1e-3);
      };
      expect_fresh();
      expect_fresh();
      job.run(feeds, /*update=*/false);
      job.run(poisoned);
      expect_fresh();
      job.write({{"second", random_array({16, 16}, 2)}});
      expect_fresh();
    }
  }
}

TEST(WeightCache, AreKeptOnlyWhereThePeakOfMemoryHasRoom) {
  PlanOptions options{.optimizer = optim::AdamW{}, .precision = Precision::kBf16Mixed};
  // The backward pass does not read the first weight.
  EXPECT_EQ(copies_in(plan(loss_of(Graph(), 64), options)), 1);
  EXPECT_EQ(copies_in(plan(loss_of(Graph(), 8), options)), 0);
  // Nor does any pass read a shard that is gathered once a step.
  options.devices = options.num_micro_batches = 2;
  options.zero = 1;
  EXPECT_EQ(copies_in(plan(loss_of(Graph(), 64), options)), 0);
}

TEST(WeightCache, OneThatIsAnOutputIsReadAsTheStepFoundIt) {
  const Graph graph;
  const Tensor weight = graph.parameter("w", {4, 4}, init::ones()).astype(DType::kBFloat16);
  const Tensor loss = ops::matmul(graph.input("x", {64, 4}), weight).mean();
  const FirstStep step(plan({loss, weight}, {.optimizer = optim::SGD{.lr = 1},
                                             .num_micro_batches = 2,
                                             .precision = Precision::kBf16Mixed}),
                       {{"x", filled({64, 4}, 1)}});
  EXPECT_THAT(step.output(1).values(), ::testing::Each(1));
}

}  // namespace
}  // namespace shardwright::testing
