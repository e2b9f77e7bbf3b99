// Stages, micro-batches and recompute: where nodes go, what is kept, and that nothing hangs.
#include "tests/arrays.h"

namespace shardwright::testing {
namespace {

using ::testing::IsEmpty;
using ::testing::SizeIs;

constexpr std::array kSchedules = {PipelineSchedule::kGPipe, PipelineSchedule::kOneFOneB};

// One layer a stage, with an edge from the first to the last and a weight that both use.
struct Chain {
  Chain(int stages, const Shape& shape, int layers_a_stage = 1) {
    const Tensor shared = graph.parameter("shared", {shape[1]}, init::normal(1));
    const Tensor first = ops::Mul().set_stage(0)(graph.input("x", shape), shared);
    Tensor x = first;
    for (int layer = 0; layer < stages * layers_a_stage; ++layer) {
      const Graph::Scope scope(graph, "layer" + std::to_string(layer));
      const Tensor w = graph.parameter("w" + std::to_string(layer), {shape[1]}, init::normal(1));
      x = ops::sin(ops::tanh(ops::Mul().set_stage(layer / layers_a_stage)(x, w)));
    }
    loss = (x * first * shared).mean();
  }

  Graph graph;
  Tensor loss;
};

TEST(Pipeline, FinishesWithSynchronousSends) {
  for (int stages = 2; stages <= 5; ++stages) {
    for (int micro_batches = 1; micro_batches <= 8; ++micro_batches) {
      for (PipelineSchedule schedule : kSchedules) {
        const Chain chain(stages, {micro_batches, 2});
        const Plan spread = plan(chain.loss, {.optimizer = optim::SGD{0.1},
                                              .devices = stages,
                                              .num_micro_batches = micro_batches,
                                              .pipeline_schedule = schedule});
        EXPECT_TRUE(matches_one_device(spread, {{"x", random_array({micro_batches, 2}, 1)}}));
      }
    }
  }
}

TEST(Pipeline, OneFOneBKeepsFewerMicroBatchesThanGPipe) {
  const auto peak = [](int micro_batches, PipelineSchedule schedule) {
    const Chain chain(2, {micro_batches * 32, 1024}, 8);
    return static_cast<double>(plan(chain.loss, {.optimizer = optim::SGD{},
                                                 .devices = 2,
                                                 .num_micro_batches = micro_batches,
                                                 .pipeline_schedule = schedule})
                                   .peak_bytes());
  };
  // Only the input grows with the number of micro-batches.
  const double input = 32 * 1024 * 4;
  EXPECT_EQ(peak(16, PipelineSchedule::kOneFOneB) - peak(8, PipelineSchedule::kOneFOneB),
            8 * input);
  EXPECT_GT(peak(16, PipelineSchedule::kGPipe), 3 * peak(16, PipelineSchedule::kOneFOneB));
}

TEST(Pipeline, RecomputeLowersThePeak) {
  const Chain chain(1, {256, 1024}, 8);
  const PlanOptions options{.optimizer = optim::SGD{}};
  const int64_t kept = plan(chain.loss, options).peak_bytes();
  for (const Primitive& primitive : chain.graph.primitives("layer*.[MT]*")) primitive.recompute();
  EXPECT_LT(plan(chain.loss, options).peak_bytes(), kept * 3 / 4);
}

TEST(Pipeline, ASharedParameterHasOneOwnerAndReturnsOneGradient) {
  const Chain chain(3, {8, 2});
  const Plan spread =
      plan(chain.loss, {.optimizer = optim::AdamW{}, .devices = 3, .num_micro_batches = 4});
  EXPECT_THAT(spread.boxes(chain.graph.tensor("shared"), 0), SizeIs(1));
  EXPECT_THAT(spread.boxes(chain.graph.tensor("shared"), 2), IsEmpty());
  const auto sends_of_shared = [&](std::string_view phase) {
    const std::vector<CollectiveInfo> all = spread.collectives(phase);
    return std::count_if(all.begin(), all.end(),
                         [](const CollectiveInfo& each) { return each.tensor == "shared"; });
  };
  EXPECT_EQ(sends_of_shared("backward"), 0);
  EXPECT_EQ(sends_of_shared("epilogue"), 1);
}

TEST(Pipeline, ANodeWithNoMarkedAncestorIsCopiedToItsUsers) {
  const Graph graph;
  const Tensor table = ops::sin(graph.arange(1000, DType::kFloat32));
  const Tensor first = ops::ReduceSum({1}, true).set_stage(0)(graph.input("x", {2, 1000}) * table);
  const Plan spread = plan(ops::Mul().set_stage(1)(first, table), {.devices = 2});
  EXPECT_EQ(FirstStep(spread, {{"x", filled({2, 1000}, 1)}}).stats[0].bytes_sent, 2 * 4);
}

TEST(Pipeline, RefusesImpossibleStages) {
  const auto planning = [](int first, int second, int devices) {
    return [=] {
      const Graph graph;
      const Tensor x =
          ops::Exp().set_stage(first).set_prim_instance_name("early")(graph.input("x", {4}));
      plan(ops::Log().set_stage(second).set_prim_instance_name("late")(x), {.devices = devices});
    };
  };
  EXPECT_THAT(planning(1, 0, 2), refuses<PlanError>("pipeline_test.cc:", "\"late\"",
                                                    "\"early\" on stage 1", "set_stage(1)"));
  EXPECT_THAT(planning(0, 2, 3),
              refuses<PlanError>("\"late\"", "none may be empty", "set_stage(1)"));
  EXPECT_THAT(planning(0, 1, 3), refuses<PlanError>("2 stages", "multiple of 2"));
}

TEST(Pipeline, ForwardNeedsNoDevicesForStages) {
  const Graph graph;
  const Tensor total =
      ops::Add().shard({{2}, {2}}).set_stage(0)(graph.input("x", {4}), graph.input("y", {4}));
  const Tensor negated = ops::Neg().set_stage(1)(total);
  const Arrays feeds{{"x", filled({4}, 1)}, {"y", filled({4}, 2)}};
  for (int devices : {2, 4, 6})
    EXPECT_THAT(
        forward({negated}, feeds, {.devices = devices, .device = DeviceKind::kCpu})[0].values(),
        ::testing::Each(-3));
}

TEST(Pipeline, RefusesMicroBatchesWhereTheLoopNeedsTheWholeBatch) {
  const Graph graph;
  const Tensor h = graph.input("x", {8, 3}) * graph.parameter("w", {3}, init::ones());
  const Tensor loss =
      ops::square(h - ops::ReduceMean({0}).set_prim_instance_name("batch_mean")(h)).sum();
  EXPECT_THAT([&] { plan(loss, {.optimizer = optim::SGD{}, .num_micro_batches = 2}); },
              refuses<PlanError>("pipeline_test.cc:", "\"batch_mean\"", "num_micro_batches=1"));
  EXPECT_TRUE(matches_one_device(plan(loss, {.optimizer = optim::SGD{}, .devices = 3}),
                                 {{"x", random_array({8, 3}, 1)}}));
}

TEST(Pipeline, StatisticsOfInputsAloneAreTakenBeforeTheLoop) {
  const Graph graph;
  const Tensor x = graph.input("x", {8, 3}) * 2;
  const Tensor loss =
      ops::square((x - x.mean({0})) * graph.parameter("w", {3}, init::normal(1))).sum();
  const Plan spread = plan(loss, {.optimizer = optim::SGD{}, .devices = 2, .num_micro_batches = 4});
  EXPECT_TRUE(matches_one_device(spread, {{"x", random_array({8, 3}, 1)}}));
  EXPECT_THAT(spread.to_string(), ::testing::HasSubstr("[8/t4/2@1, 3]"));
}

}  // namespace
}  // namespace shardwright::testing
