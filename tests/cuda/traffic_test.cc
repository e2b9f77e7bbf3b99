// What a GPU's step launches and moves, on a model that is no preset.
#include <fmt/format.h>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "kernels/call_cost.h"
#include "kernels/library/attention.h"
#include "parallel/planned.h"
#include "runtime/exec/local_job.h"
#include "tests/cuda/harness.h"
#include "tests/cuda/model_calls.h"

namespace shardwright::internal {
namespace {

using testing::SizeIs;

constexpr int64_t kRows = 4096;
constexpr int64_t kWidth = 64;
constexpr int64_t kClasses = 40000;

const Program& program_of(const Plan& plan) { return PlanAccess::get(plan).data->program_of(0); }

Plan classifier(int layers, int micro_batches = 1) {
  const Graph graph;
  Tensor x = graph.input("x", {kRows, kWidth});
  for (int layer = 0; layer < layers; ++layer) {
    x = ops::relu(ops::matmul(
        x, graph.parameter(fmt::format("w{}", layer), {kWidth, kWidth}, init::normal(0.1))));
  }
  const Tensor logits = ops::matmul(x, graph.parameter("head", {kWidth, kClasses}, init::zeros()));
  return plan(ops::cross_entropy(logits, graph.input("labels", {kRows}, DType::kInt32)),
              {.optimizer = optim::AdamW{},
               .clip_norm = 1,
               .num_micro_batches = micro_batches,
               .device = DeviceKind::kCuda,
               .precision = Precision::kBf16Mixed});
}

int launches_in(const Plan& plan, Phase phase) {
  int count = 0;
  for (const Task& task : program_of(plan).tasks)
    count += task.phase == phase ? static_cast<int>(task.instructions.size()) : 0;
  return count;
}

TEST(Traffic, CrossEntropyAndItsGradientAreOneKernelThatOverwritesTheLogits) {
  for (const int micro_batches : {1, 4}) {
    const Plan step = classifier(2, micro_batches);
    const int64_t logits_bytes = kRows / micro_batches * kClasses * 2;
    std::vector<Call> large;
    for (const Call& call : program_of(step).calls) {
      if (matrix_flops(call) == 0 && memory_bytes(call) >= logits_bytes) large.push_back(call);
    }
    ASSERT_THAT(large, SizeIs(1));
    EXPECT_LT(memory_bytes(large[0]), 2.01 * logits_bytes);
    // A weight has two moments, a gradient and a bfloat16 copy.
    EXPECT_LT(step.peak_bytes(), 1.1 * logits_bytes + 18 * kWidth * kClasses);
  }
}

TEST(Traffic, AGatedActivationMovesOnlyItsOperandsAndResults) {
  constexpr int64_t kHidden = 2048;
  constexpr int64_t kTensorBytes = 2 * kRows * kHidden;
  const Graph graph;
  const Tensor x = graph.input("x", {kRows, kWidth});
  const auto project = [&](const std::string& name) {
    return ops::matmul(x, graph.parameter(name, {kWidth, kHidden}, init::zeros())) +
           graph.parameter(name + ".bias", {kHidden}, init::zeros());
  };
  const Tensor y = ops::matmul(ops::silu(project("gate")) * project("up"),
                               graph.parameter("down", {kHidden, kWidth}, init::zeros()));
  const Plan step = plan(
      (y * y).mean(),
      {.optimizer = optim::SGD{}, .device = DeviceKind::kCuda, .precision = Precision::kBf16Mixed});
  std::vector<int64_t> tensors_moved;
  for (const Call& call : program_of(step).calls) {
    if (matrix_flops(call) == 0 && memory_bytes(call) >= kTensorBytes)
      tensors_moved.push_back(memory_bytes(call) / kTensorBytes);
  }
  EXPECT_THAT(tensors_moved, ::testing::ElementsAre(3, 5));
}

TEST(Traffic, ATensorThatIsReadThroughTwoViewsCountsOnce) {
  const Graph graph;
  const Tensor x = graph.input("x", {kWidth, kWidth});
  const Plan step = plan(x * ops::transpose(x, {1, 0}), {.device = DeviceKind::kCuda});
  ASSERT_THAT(program_of(step).calls, SizeIs(1));
  EXPECT_EQ(memory_bytes(program_of(step).calls[0]), 2 * kWidth * kWidth * 4);
}

TEST(Traffic, EqualLayersShareTheOptimizersLaunches) {
  const Plan few = classifier(1);
  const Plan many = classifier(18);
  EXPECT_LE(launches_in(many, Phase::kUpdate), launches_in(few, Phase::kUpdate) + 2);
  EXPECT_LE(launches_in(many, Phase::kEpilogue), launches_in(few, Phase::kEpilogue) + 1);
}

TEST(Traffic, ADeterministicPlanTellsEveryLibraryCallAndKeepsRoomForTheScores) {
  const models::Config config = models::preset("gpt2-mini");
  for (const bool deterministic : {false, true}) {
    const Plan step = plan(models::build(config).loss, {.optimizer = optim::AdamW{},
                                                        .device = DeviceKind::kCuda,
                                                        .precision = Precision::kBf16Mixed,
                                                        .deterministic = deterministic});
    for (const Call& call : program_of(step).calls) {
      EXPECT_EQ(has_flag(call, "deterministic"), deterministic && matrix_flops(call) > 0);
      if (call.kind != kAttentionGradCall) continue;
      const int64_t heads = config.batch * config.heads;
      const int64_t sums = (1 << 20) + 1024 * config.batch + 4 * heads * config.seq * (64 + 2);
      EXPECT_EQ(call.workspace_bytes - sums,
                deterministic ? 2 * heads * config.seq * config.seq : 0);
    }
  }
}

class ChunkedLoss : public OnRunner {};
INSTANTIATE_TEST_SUITE_P(, ChunkedLoss, ::testing::Values(Runner::kInterpreter, Runner::kGpu),
                         runner_name);

// The head's weight is computed from an input, so its gradient is a sum over rows in bfloat16.
TEST_P(ChunkedLoss, GivesTheGradientsOfWholeLogits) {
  const Graph graph;
  const Tensor x = graph.input("x", {22, 8}) * graph.parameter("gain", {8}, init::normal(1));
  const Tensor w = graph.parameter("w", {43, 8}, init::normal(1)) +
                   graph.input("shift", {43, 8}, DType::kFloat32, std::nullopt);
  const Tensor logits = ops::linear(x, w, graph.parameter("bias", {43}, init::normal(1)));
  const Plan whole = plan(ops::cross_entropy(logits, graph.input("labels", {22}, DType::kInt32)),
                          {.optimizer = optim::SGD{.lr = 0.0},
                           .device = DeviceKind::kCuda,
                           .precision = Precision::kBf16Mixed});
  const Planned& planned = PlanAccess::get(whole);
  Planned request{.options = planned.options, .graph = planned.graph, .outputs = planned.outputs};
  request.chunk_limits = {.least_rows = 8, .least_bytes = 1, .least_columns = 8};
  const Plan chunked = fulfil(std::move(request));
  const auto matmuls_in = [](const Plan& step) {
    return std::ranges::count(program_of(step).calls, CallKind::kMatMul, &Call::kind);
  };
  EXPECT_EQ(matmuls_in(chunked), 3 * matmuls_in(whole));

  Arrays feeds = {{"x", Array(DType::kFloat32, {22, 8})},
                  {"shift", Array(DType::kFloat32, {43, 8})},
                  {"labels", Array(DType::kInt32, {22})}};
  for (int i = 0; i < 22 * 8; ++i) feeds["x"].set(i, (i * 37 % 17 - 8) / 8.0);
  LocalJob in_chunks(chunked, [] { return make_device(GetParam()); });
  LocalJob at_once(whole, [] { return make_device(GetParam()); });
  // From the second step on, a GPU replays its graphs. The chunks have eight rows.
  for (const auto& [wanted, rows_run] : {std::pair{17, 22}, {3, 8}, {9, 16}, {22, 22}}) {
    for (int i = 0; i < 22; ++i) feeds["labels"].set(i * 5 % 22, i < wanted ? 2 * i : -100);
    EXPECT_EQ(in_chunks.run(feeds)[0].matrix_flops, 6 * rows_run * 8 * 43);
    at_once.run(feeds);
    const Arrays actual = in_chunks.read(PortKind::kGradient);
    // A sum in another order may round to the next bfloat16.
    for (const auto& [name, expected] : at_once.read(PortKind::kGradient))
      EXPECT_LT(relative_error(actual.at(name), expected), 0x1p-7) << name << ", " << wanted;
  }
}

class LargeLogits : public OnRunner {};
INSTANTIATE_TEST_SUITE_P(, LargeLogits, ::testing::Values(Runner::kGpu), runner_name);

// Each row's loss. A maximum over only some of the rows keeps the logits from being taken in
// chunks.
Plan losses_of_whole_logits(int64_t batch, int64_t seq) {
  const Graph graph;
  const Tensor logits = ops::matmul(graph.input("x", {batch, seq, 8}),
                                    graph.parameter("w", {8, 50257}, init::normal(1)));
  const Tensor targets = graph.input("targets", {batch, seq}, DType::kInt32);
  return plan({ops::CrossEntropy(-100, "none")(logits, targets), logits.max({0, 2})},
              {.device = DeviceKind::kCuda});
}

TEST(Traffic, TheLargeLogitsHaveOverTwoToThe31Elements) {
  EXPECT_GT(losses_of_whole_logits(48, 1024).peak_bytes(), int64_t{4} << 31);
}

TEST_P(LargeLogits, TheLastRowsLossIsThatOfTheRowAlone) {
  const auto last_loss = [](int64_t batch, int64_t seq) {
    LocalJob job(losses_of_whole_logits(batch, seq), [] { return make_device(GetParam()); });
    Arrays feeds = {{"x", Array(DType::kFloat32, {batch, seq, 8})},
                    {"targets", Array(DType::kInt32, {batch, seq})}};
    feeds["x"].set(batch * seq * 8 - 1, 2);
    feeds["targets"].set(batch * seq - 1, 50256);
    job.run(feeds);
    return job.read(PortKind::kOutput).at(output_name(0)).get(batch * seq - 1);
  };
  EXPECT_NEAR(last_loss(48, 1024), last_loss(1, 1), 1e-4);
}

}  // namespace
}  // namespace shardwright::internal
