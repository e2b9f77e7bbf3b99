// Pipeline schedules and the simulator, against arithmetic.
#include "parallel/pipeline/schedule.h"

#include "parallel/cost/memory_use.h"
#include "parallel/cost/simulate.h"
#include "parallel/cost/timing.h"
#include "tests/arrays.h"
#include "tests/parallel/plan_access.h"

namespace shardwright::testing {
namespace {

using internal::Cluster;
using internal::TransferKind;

constexpr int kWidth = 64;
constexpr int kRows = 4;

// Only products take time: one second for each of a micro-batch.
Cluster matmuls_only(int devices) {
  const double rate = 2.0 * kRows * kWidth * kWidth;
  return {.device = DeviceKind::kCpu,
          .devices_per_node = devices,
          .cores = devices,
          .rates = {.matrix_32 = rate,
                    .attention = 1,
                    .operations = 1e18,
                    .bandwidth = 1e18,
                    .overlap = 1},
          .levels = {{devices, 1e18, 0}, {0, 1e18, 0}}};
}

// Eight equal layers, each with one product forward and two backward.
Plan chain(int blocks, int rounds, int micro_batches, PipelineSchedule schedule) {
  const Graph graph;
  Tensor x = graph.input("x", {int64_t{kRows} * micro_batches, kWidth}) *
             graph.parameter("scale", {}, init::ones());
  for (int layer = 0; layer < 8; ++layer) {
    const Tensor w =
        graph.parameter("w" + std::to_string(layer), {kWidth, kWidth}, init::normal(0.1));
    x = ops::tanh(ops::MatMul().set_stage(layer * blocks * rounds / 8)(x, w));
  }
  return plan(x.mean(), {.optimizer = optim::AdamW{},
                         .devices = blocks,
                         .num_micro_batches = micro_batches,
                         .pipeline_schedule = schedule,
                         .virtual_stages = rounds});
}

TEST(Simulator, GivesEachSchedulesKnownBubble) {
  const auto time_of = [](int rounds, PipelineSchedule schedule) {
    return simulate(data_of(chain(4, rounds, 8, schedule)), matmuls_only(4));
  };
  // A block's two layers take 2 s forward and 4 s backward, of which 2 s are for the weights.
  EXPECT_NEAR(time_of(1, PipelineSchedule::kOneFOneB).compute, 8 * 6, 1e-6);
  EXPECT_NEAR(time_of(1, PipelineSchedule::kGPipe).bubble, 3 * 6, 1e-6);
  EXPECT_NEAR(time_of(1, PipelineSchedule::kOneFOneB).bubble, 3 * 6, 1e-6);
  EXPECT_NEAR(time_of(2, PipelineSchedule::kInterleaved).bubble, 3 * 6 / 2.0, 1e-6);
  EXPECT_NEAR(time_of(1, PipelineSchedule::kZeroBubble).bubble, 3 * (2 + 2 - 2), 1e-6);
  EXPECT_LT(time_of(2, PipelineSchedule::kZeroBubble).bubble, 3 * 6 / 2.0);
}

TEST(Simulator, WorkersThatShareCoresTakeTheSumOfTheirWorkAndATenth) {
  Cluster cluster = matmuls_only(4);
  cluster.cores = 1;
  EXPECT_NEAR(simulate(data_of(chain(4, 1, 8, PipelineSchedule::kOneFOneB)), cluster).total(),
              8 * 8 * 3 * 1.1, 1e-6);
}

TEST(Simulator, HidesGradientsSumsBehindTheBackwardPass) {
  const Graph graph;
  Tensor x = graph.input("x", {int64_t{2} * kRows, kWidth});
  for (int layer = 0; layer < 4; ++layer)
    x = ops::matmul(
        x, graph.parameter("w" + std::to_string(layer), {kWidth, kWidth}, init::normal(0.1)));
  const Plan planned = plan(x.sum(), {.optimizer = optim::SGD{}, .devices = 2});
  // Each all-reduce takes half a second, and only the last has nothing to hide behind.
  Cluster cluster = matmuls_only(2);
  cluster.levels[0].bandwidth = 2 * 4.0 * kWidth * kWidth;
  EXPECT_NEAR(simulate(data_of(planned), cluster).communication, 0.5, 1e-3);
  cluster.rates.overlap = 0;
  EXPECT_NEAR(simulate(data_of(planned), cluster).communication, 2, 1e-3);
}

TEST(Timing, ACollectiveIsAsFastAsItsSlowestLevel) {
  const Cluster cluster{.nodes = 4, .devices_per_node = 8, .levels = {{8, 400, 0}, {0, 10, 0}}};
  const internal::Timing timing(cluster, 32, 32);
  EXPECT_DOUBLE_EQ(timing.collective(TransferKind::kAllReduce, 800, {{8, 1}}), 2 * 700 / 400.0);
  EXPECT_DOUBLE_EQ(timing.collective(TransferKind::kAllGather, 800, {{4, 8}}), 600 / 10.0);
  // A node's eight members leave it through eight ports.
  EXPECT_DOUBLE_EQ(timing.collective(TransferKind::kAllGather, 3200, {{32, 1}}), 3100 / 80.0);
  EXPECT_DOUBLE_EQ(timing.collective(TransferKind::kAllToAll, 3200, {{32, 1}}), 2400 / 10.0);
  EXPECT_DOUBLE_EQ(timing.message(400, 0, 7), 1);
  EXPECT_DOUBLE_EQ(timing.message(400, 7, 8), 40);
}

TEST(MemoryUse, CountsEachKindOnTheFullestRank) {
  constexpr int64_t kWeights = int64_t{2} * 4 * kWidth * kWidth;
  constexpr int64_t kActivation = int64_t{4} * kRows * kWidth;
  const auto use = [](PipelineSchedule schedule) {
    return fullest_memory_use(data_of(chain(4, 1, 8, schedule)));
  };
  const auto [weights, optimizer, gradients, activations, temporaries] =
      use(PipelineSchedule::kOneFOneB).peak;
  EXPECT_NEAR(weights, kWeights, kWeights / 10.0);
  EXPECT_NEAR(optimizer, 2 * kWeights, kWeights / 10.0);
  EXPECT_NEAR(gradients, kWeights, kWeights / 10.0);
  // Four more micro-batches are in flight, each with at least two results.
  EXPECT_GE(use(PipelineSchedule::kGPipe).peak[3], activations + 8 * kActivation);
  EXPECT_LE(weights + optimizer + gradients + activations + temporaries,
            use(PipelineSchedule::kOneFOneB).arena_bytes);
}

TEST(Schedules, VirtualStagesGoRoundTheRanks) {
  const Plan planned = chain(2, 4, 3, PipelineSchedule::kInterleaved);
  EXPECT_EQ(planned.stages(), 8);
  for (int block = 0; block < 2; ++block) {
    std::set<std::string> held;
    for (const internal::Port& port : data_of(planned).stages[block].ports) {
      if (port.kind == internal::PortKind::kParameter && port.name != "scale")
        held.insert(port.name);
    }
    EXPECT_EQ(held, (block == 0 ? std::set<std::string>{"w0", "w2", "w4", "w6"}
                                : std::set<std::string>{"w1", "w3", "w5", "w7"}));
  }
  EXPECT_TRUE(matches_one_device(planned, {{"x", random_array({int64_t{3} * kRows, kWidth}, 1)}}));
}

}  // namespace
}  // namespace shardwright::testing
