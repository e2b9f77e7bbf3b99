// The C++ Job, against arithmetic done here.
#include "launcher/job/job.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <future>
#include <numeric>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "launcher/os/process.h"
#include "tests/launcher/command.h"

namespace shardwright::internal {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Small whole numbers, so that sums of them are exact in any order.
Array pattern(const Shape& shape, int period) {
  Array array(DType::kFloat64, shape);
  const int64_t size = array.size();
  for (int64_t i = 0; i < size; ++i) array.set(i, static_cast<double>(i % period - 1));
  return array;
}

// loss = sum(x @ w), so every column of w's gradient is x summed over its rows.
struct Linear {
  Linear(int64_t rows, int64_t inner, int64_t columns, int devices)
      : x(pattern({rows, inner}, 5)), w(pattern({inner, columns}, 7)), feeds({{"x", x}}) {
    const Graph graph;
    y = ops::MatMul().shard({{1, devices}, {devices, 1}})(
        graph.input("x", x.shape(), DType::kFloat64), graph.parameter("w", w));
    training.emplace(
        plan(y.sum(),
             {.optimizer = optim::SGD{.lr = 0.5}, .devices = devices, .device = DeviceKind::kCpu}));
  }

  Array gradient() const {
    const int64_t inner = w.shape()[0];
    const int64_t columns = w.shape()[1];
    Array gradient(DType::kFloat64, w.shape());
    for (int64_t k = 0; k < inner; ++k) {
      double sum = 0;
      for (int64_t row = 0; row < x.shape()[0]; ++row) sum += x.get(row * inner + k);
      for (int64_t column = 0; column < columns; ++column) gradient.set(k * columns + column, sum);
    }
    return gradient;
  }

  Array x;
  Array w;
  Arrays feeds;
  Tensor y;
  std::optional<Plan> training;
};

double dot(const Array& a, const Array& b) {
  double sum = 0;
  for (int64_t i = a.size(); i-- > 0;) sum += a.get(i) * b.get(i);
  return sum;
}

TEST(Job, TrainsOnTensorsAboveTheMessageLimit) {
  // The feed, the parameter and each rank's half of it all take more than 4 MiB.
  const Linear model(600, 1100, 1000, 2);
  const Array gradient = model.gradient();
  Job job = launch(*model.training);
  EXPECT_TRUE(job.gradients(model.feeds) == (Arrays{{"w", gradient}}));
  EXPECT_TRUE(job.parameters() == (Arrays{{"w", model.w}}));

  const StepResult first = job.step(model.feeds);
  EXPECT_EQ(first.loss, dot(model.w, gradient));
  EXPECT_DOUBLE_EQ(first.grad_norm, std::sqrt(dot(gradient, gradient)));
  const double second_loss = first.loss - 0.5 * dot(gradient, gradient);
  EXPECT_EQ(dot(job.parameters().at("w"), gradient), second_loss);
  EXPECT_EQ(job.outputs(model.feeds).at(0).get(0), second_loss);
  EXPECT_EQ(job.step(model.feeds).loss, second_loss);
}

// Each stage scales by a weight of 1, and the last adds the first's result, which skips the one
// between. Sends between processes are synchronous, whatever their size.
// The first stage's result also goes straight to the last. Every weight is 1.
void expect_pipeline_finishes(int stages, int micro_batches, int64_t bytes) {
  SCOPED_TRACE(testing::Message() << stages << " stages, " << micro_batches << " micro-batches");
  const int64_t width = bytes / size_of(DType::kFloat64);
  const Graph graph;
  Tensor x = ops::broadcast_to(graph.input("x", {micro_batches, 1}, DType::kFloat64),
                               {micro_batches, width});
  Tensor first;
  for (int stage = 0; stage < stages; ++stage) {
    x = ops::Mul().set_stage(stage)(
        x, graph.parameter(std::to_string(stage), Array(DType::kFloat64, {}, {1})));
    if (stage == 0) first = x;
  }
  Job job = launch(plan((x + first).sum(), {.optimizer = optim::SGD{},
                                            .devices = stages,
                                            .num_micro_batches = micro_batches,
                                            .device = DeviceKind::kCpu}));
  std::vector<double> feed(micro_batches);
  std::iota(feed.begin(), feed.end(), 1);
  const Arrays gradients = job.gradients({{"x", Array(DType::kFloat64, {micro_batches, 1}, feed)}});
  const int64_t sum = width * micro_batches * (micro_batches + 1) / 2;
  for (int stage = 0; stage < stages; ++stage)
    EXPECT_EQ(gradients.at(std::to_string(stage)).get(0), stage == 0 ? 2 * sum : sum);
}

TEST(Job, StagesThatBothSendFirstFinish) {
  for (int stages = 2; stages <= 5; ++stages) {
    for (int micro_batches = 1; micro_batches <= 8; ++micro_batches)
      expect_pipeline_finishes(stages, micro_batches, 16);
  }
}

TEST(Job, StagesThatBothSendLargeValuesFirstFinish) {
  for (const auto& [stages, micro_batches] : {std::pair(2, 8), std::pair(3, 3), std::pair(5, 1)})
    expect_pipeline_finishes(stages, micro_batches, int64_t{64} << 20);
}

TEST(Job, RunsAForwardOnlyPlan) {
  const Linear model(2, 3, 2, 3);
  Job job = launch(plan({model.y, model.y.max()}, {.devices = 3, .device = DeviceKind::kCpu}));
  // [[-1, 0, 1], [2, 3, -1]] @ [[-1, 0], [1, 2], [3, 4]]
  EXPECT_THAT(job.outputs(model.feeds),
              testing::ElementsAre(Array(DType::kFloat64, {2, 2}, {4, 4, -2, 2}),
                                   Array(DType::kFloat64, {}, {4})));
  EXPECT_THAT([&] { job.step(model.feeds); }, ThrowsMessage<ValueError>(HasSubstr("optimizer")));
}

TEST(Job, SurvivesBadFeedsAndTheThreadThatLaunchedIt) {
  const Linear model(2, 3, 2, 1);
  Job job = std::async(std::launch::async, [&] { return launch(*model.training); }).get();
  EXPECT_THROW(job.step({}), ValueError);
  EXPECT_THROW(job.step({{"x", pattern({3, 3}, 5)}}), ValueError);
  EXPECT_EQ(job.step(model.feeds).loss, 8);

  const Arrays before = job.parameters();
  Arrays poisoned = model.feeds;
  poisoned.at("x").set(0, NAN);
  EXPECT_THAT([&] { job.step(poisoned); }, ThrowsMessage<Error>(HasSubstr("at step 2")));
  EXPECT_EQ(job.parameters(), before);
}

TEST(Job, ItsDestructorStopsTheWorkers) {
  const Linear model(2, 3, 2, 3);
  const ScratchFolder logs;
  {
    const Job job = launch(*model.training, {.log_directory = logs.path()});
    EXPECT_GE(descendants_of(getpid()).size(), 3);
  }
  EXPECT_THAT(descendants_of(getpid()), testing::IsEmpty());
  EXPECT_THAT(file_contents(logs.path() / "rank-2.log"), HasSubstr("dismissed"));
}

TEST(Job, NamesADeadWorkerInEveryLaterCall) {
  const Linear model(2, 3, 2, 1);
  Job job = launch(*model.training);
  kill(descendants_of(getpid()).back(), SIGKILL);
  EXPECT_THAT([&] { job.step(model.feeds); }, ThrowsMessage<Error>(HasSubstr("rank 0")));
  EXPECT_THAT([&] { job.parameters(); }, ThrowsMessage<Error>(HasSubstr("rank 0")));
}

TEST(Job, SaysWhyWorkersDoNotStart) {
  const Linear model(2, 3, 2, 3);
  const ScratchFolder folder;
  EXPECT_THROW(launch(*model.training, {.program = folder.path() / "absent"}), ValueError);

  // A program that is sound, but for one of its workers.
  const std::string script = folder.write("flaky", R"(#!/bin/sh
if [ "$SHARDWRIGHT_RANK" = 1 ]; then echo "no such library" >&2; exit 127; fi
exec "$(dirname "$0")/real" "$@"
)");
  std::filesystem::permissions(script, std::filesystem::perms::owner_all);
  std::filesystem::create_symlink(program(), folder.path() / "real");
  EXPECT_THAT([&] { launch(*model.training, {.program = script}); },
              ThrowsMessage<Error>(testing::AllOf(HasSubstr("no such library"),
                                                  testing::ContainsRegex("heard from:.*rank 1"))));
  EXPECT_THAT(descendants_of(getpid()), testing::IsEmpty());
}

}  // namespace
}  // namespace shardwright::internal
