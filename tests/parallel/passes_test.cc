// What each of the planner's passes does to a small graph, read from the text that it prints.
#include <gmock/gmock.h>

#include <sstream>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "parallel/planned.h"
#include "tests/parallel/plan_access.h"

namespace shardwright {
namespace {

using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

// Megatron's MLP: "up" is sharded by its columns, and "down" by the dimension that it sums over.
Plan tensor_parallel_mlp(PlanOptions options, int last_stage = 0, bool recompute = false) {
  Graph graph;
  const Tensor x = graph.input("x", {8, 4});
  const Tensor up =
      ops::MatMul()
          .shard({{1, 1}, {1, 2}})
          .set_stage(0)
          .set_prim_instance_name("up")(x, graph.parameter("w1", {4, 6}, init::normal(1)));
  const Tensor h = ops::Tanh().recompute(recompute).set_prim_instance_name("act")(up);
  const Tensor y =
      ops::MatMul()
          .set_stage(last_stage)
          .set_prim_instance_name("down")(h, graph.parameter("w2", {6, 4}, init::normal(1)));
  options.optimizer = optim::SGD{};
  options.device = DeviceKind::kCpu;
  return plan((y * y).sum(), options);
}

std::map<std::string, std::string> prints_of(const Plan& plan) {
  std::map<std::string, std::string> prints;
  for (const auto& [pass, text] : internal::print_passes(plan)) prints[pass] = text;
  return prints;
}

std::vector<std::string> lines_with(const std::string& text, std::string_view part) {
  std::vector<std::string> found;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    if (line.find(part) != std::string::npos) found.push_back(line);
  }
  return found;
}

TEST(PrintedPasses, PropagationShardsTheUnmarkedNodes) {
  auto prints = prints_of(tensor_parallel_mlp({.devices = 2}));
  EXPECT_THAT(prints["simplify"], Not(HasSubstr("constrained")));
  EXPECT_THAT(prints["constrain"], HasSubstr("\"up\" forward, stage 0, constrained\n"));
  EXPECT_THAT(prints["decompose"], Not(HasSubstr("->")));
  EXPECT_THAT(prints["propagate"], HasSubstr("\"act\" forward, stage 0 -> [8, 6/2@1]\n"));
  EXPECT_THAT(prints["propagate"], HasSubstr("\"w2\" forward, stage 0 -> [6/2@1, 4]\n"));
  EXPECT_THAT(prints["propagate"], HasSubstr("\"down\" forward, stage 0 -> [8, 4] partial sum"));
}

TEST(PrintedPasses, OnlyPartitioningMakesCollectives) {
  auto prints = prints_of(tensor_parallel_mlp({.devices = 2}));
  EXPECT_THAT(prints["fold_stages"], Not(HasSubstr("all_reduce")));
  EXPECT_THAT(lines_with(prints["partition"], "float32[8, 4] = all_reduce"),
              ElementsAre(ContainsRegex("^forward, stage 0: .* \"down\"$")));
}

TEST(PrintedPasses, TrainingAddsAGradientForEachParameter) {
  auto prints = prints_of(tensor_parallel_mlp({.devices = 2}));
  EXPECT_THAT(prints["apply_precision"], Not(HasSubstr("backward")));
  EXPECT_THAT(lines_with(prints["add_training"], "gradient \""),
              ElementsAre(HasSubstr("\"w2\""), HasSubstr("\"w1\"")));
}

TEST(PrintedPasses, RecomputationCopiesANodeIntoTheBackwardPass) {
  auto prints = prints_of(tensor_parallel_mlp({.devices = 2}, 0, /*recompute=*/true));
  EXPECT_THAT(lines_with(prints["propagate"], "= Tanh("), ElementsAre(HasSubstr("forward")));
  EXPECT_THAT(lines_with(prints["recompute"], "= Tanh("),
              ElementsAre(HasSubstr("forward"), HasSubstr("backward")));
}

TEST(PrintedPasses, TheFirstStageRunsOneMicroBatchAheadUnderOneFOneB) {
  const Plan staged = tensor_parallel_mlp({.devices = 4, .num_micro_batches = 3}, 1);
  auto prints = prints_of(staged);
  std::string order;
  for (const std::string& line : lines_with(prints["order_tasks"], "ward, micro-batch")) {
    if (line.starts_with("stage 0")) order += {line[9], line.back(), ' '};
  }
  EXPECT_EQ(order, "f0 f1 b0 f2 b1 b2 ");
  EXPECT_THAT(prints["group_tasks"], ContainsRegex("link 0, after stage 0's forward:\n.* = send"));
  EXPECT_EQ(prints["build_programs"], describe(data_of(staged)));
}

}  // namespace
}  // namespace shardwright
