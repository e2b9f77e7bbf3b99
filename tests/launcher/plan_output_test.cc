// What `plan` prints, as text, as JSON and as a page.
#include <gmock/gmock.h>

#include <algorithm>

#include "launcher/shardwright.h"
#include "tests/launcher/command.h"

namespace shardwright::internal {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

TEST(Plan, PrintsItsFiguresAsJson) {
  const Words command = {"plan", "--model", "gpt2-mini", "--device", "cpu", "--devices", "4"};
  const Json plan = run_for_json(command + Words{"--parallel", "dp=-1,pp=2"});
  EXPECT_EQ(plan.at("fits"), true);
  EXPECT_GT(plan.at("step_seconds"), 0);
  EXPECT_GT(plan.at("planning_seconds"), 0);
  EXPECT_THAT(plan.at("parallel").get<std::string>(), HasSubstr("dp=2,tp=1,pp=2"));
  ASSERT_EQ(plan.at("ranks").size(), 4);
  EXPECT_EQ(plan.at("peak_bytes"),
            std::max(plan.at("ranks")[0].at("arena_bytes"), plan.at("ranks")[2].at("arena_bytes")));

  EXPECT_EQ(run_for_json(command + Words{"--memory", "50MB"}).at("fits"), false);
  EXPECT_THAT(run_command(command).output, AllOf(HasSubstr("Runner-up"), HasSubstr("It fits")));
}

TEST(Plan, ForCudaNeedsNoGpu) {
  const Words command = {"plan", "--device", "cuda", "--model"};
  const Json small = run_for_json(command + Words{"gpt2-124m"});
  EXPECT_EQ(small.at("precision"), "bf16-mixed");
  EXPECT_EQ(small.at("fits"), true);
  // Weights and two moments, in float32.
  EXPECT_GT(small.at("peak_bytes"), 124e6 * 12);
  EXPECT_EQ(run_for_json(command + Words{"llama3-8b"}).at("fits"), false);
}

TEST(Plan, AnswersFirstAndListsTheNodesOnRequest) {
  const Outcome large =
      run_command({"plan", "--model", "llama3-8b", "--cluster", "h100:128x8", "--global-batch",
                   "128", "--parallel", "dp=8,tp=8,pp=16,virtual=1,num_micro_batches=16"});
  EXPECT_LT(std::ranges::count(large.output, '\n'), 40);
  // Meta gives Llama 3 8B 8.03 billion parameters.
  EXPECT_THAT(large.output,
              ContainsRegex("^Model: +llama3-8b, with 8.0 billion parameters\n"
                            "Batch: +128 x 8192 tokens a step\n"
                            "Devices: +1024 cuda devices of h100:128x8, in bf16-mixed\n"
                            "Memory: +It fits: [^\n]+\n"
                            "Layout: +dp=8,tp=8,pp=16,[^\n]+\n"
                            "Throughput: +[0-9]+ tokens/s predicted[^\n]+\n"
                            "MFU: +[0-9.]+% predicted"));
  EXPECT_THAT(large.output, Not(HasSubstr("local shape")));
  EXPECT_THAT(run_command({"plan", "--model", "gpt2-mini", "--device", "cpu", "--nodes"}).output,
              AllOf(HasSubstr("MFU:"), HasSubstr("local shape"), HasSubstr("sent a step")));
}

TEST(Plan, MfuCountsTheModelsWorkAndNotRecomputation) {
  // Six FLOPs a token for each weight of a matmul, and for half of each layer's attention scores.
  constexpr double kPerToken = 6 * (12 * (12.0 * 768 * 768 + 1024 * 768) + 50304.0 * 768);
  constexpr double kH100Peak = 989e12;
  const Words command = {"plan", "--model", "gpt2-124m", "--device", "cuda", "--parallel"};
  for (const char* layout : {"dp=4", "tp=2,pp=2,num_micro_batches=2,recompute=full"}) {
    const Json plan = run_for_json(command + Words{layout, "--global-batch", "8"});
    const double tokens_per_s = 8 * 1024 / plan.at("step_seconds").get<double>();
    EXPECT_DOUBLE_EQ(plan.at("tokens_per_s"), tokens_per_s) << layout;
    EXPECT_NEAR(plan.at("mfu"), tokens_per_s * kPerToken / (4 * kH100Peak), 1e-9) << layout;
  }
}

// Two matmuls, with the marks that `first` and `second` have.
Tensor two_layer_loss(Graph& graph, const Primitive& first, const Primitive& second) {
  const Tensor x = graph.input("x", {16, 32});
  const Tensor hidden = ops::ReLU()(first(x, graph.parameter("up", {32, 64}, init::zeros())));
  return second(hidden, graph.parameter("down", {64, 32}, init::zeros())).sum();
}

TEST(Plan, DerivesTheDegreesOfAMarkedGraph) {
  const auto summary = [](const Strategy& up, const Strategy& down, int zero) {
    Graph graph;
    const Tensor loss = two_layer_loss(graph, ops::MatMul().shard(up), ops::MatMul().shard(down));
    return plan(loss, {.optimizer = optim::SGD(), .devices = 8, .zero = zero}).explain();
  };
  EXPECT_THAT(summary({{2, 1}, {1, 4}}, {{2, 4}, {4, 1}}, 0),
              AllOf(ContainsRegex("Layout: +dp=2,tp=4,pp=1,"), HasSubstr("16 samples a step"),
                    HasSubstr("samples/s predicted"), Not(HasSubstr("marks,"))));
  EXPECT_THAT(summary({{4, 1}, {1, 2}}, {{4, 2}, {2, 1}}, 3),
              ContainsRegex("Layout: +dp=4,tp=2,pp=1,[^\n]*zero=3"));
  EXPECT_THAT(summary({{2, 1}, {1, 1}}, {{2, 1}, {1, 1}}, 0),
              ContainsRegex("Layout: +dp=2,tp=1,pp=1,[^\n]*replicated 4 times"));
}

TEST(Plan, ManyWarningsDoNotCrowdOutTheAnswer) {
  Graph graph;
  const Tensor loss = two_layer_loss(graph, ops::MatMul(), ops::MatMul());
  for (int i = 0; i < 50; ++i) graph.parameter("unused\n" + std::to_string(i), {1}, init::zeros());
  const Plan planned = plan(loss, {.optimizer = optim::SGD()});
  EXPECT_LT(std::ranges::count(planned.explain(), '\n'), 40);
  EXPECT_THAT(planned.explain(), HasSubstr("warning: "));
}

TEST(Plan, ThePageHasTheHeadAndTheDevicesCapacity) {
  const ScratchFolder folder;
  const std::filesystem::path page = folder.path() / "plan.html";
  const Outcome outcome = run_command({"plan", "--model", "gpt2-mini", "--device", "cuda",
                                       "--parallel", "dp=2", "--memory", "3GiB", "--html", page});
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  const size_t begin = outcome.output.find("It fits");
  ASSERT_NE(begin, std::string::npos) << outcome.output;
  const std::string verdict =
      outcome.output.substr(begin, outcome.output.find('\n', begin) - begin);
  EXPECT_THAT(file_contents(page),
              AllOf(HasSubstr("gpt2-mini"), HasSubstr(verdict), HasSubstr("tokens/s predicted"),
                    HasSubstr("the device's capacity, 3.0 GiB<")));
}

}  // namespace
}  // namespace shardwright::internal
