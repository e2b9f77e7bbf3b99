// Optimizers, clipping and schedules against PyTorch's. optimizer_results.py has the same cases.
#include <fmt/format.h>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "parallel/planned.h"
#include "tests/oracle/oracle.h"

namespace shardwright::internal {
namespace {

constexpr int kOptimizerSteps = 10;

const std::map<std::string, PlanOptions> kCases = {
    {"sgd", {optim::SGD{0.3}}},
    {"sgd_defaults", {optim::SGD{}}},
    {"sgd_clipped", {optim::SGD{0.3}, 0.3}},
    {"adamw_defaults", {optim::AdamW{}}},
    {"adamw", {optim::AdamW{0.05, {0.8, 0.9}, 1e-3, 0.2}, 0.3}},
    {"warmup", {optim::SGD{lr::constant(0.5, 4)}}},
    {"linear", {optim::SGD{lr::linear(0.5, 7)}}},
    {"warmup_linear", {optim::AdamW{lr::linear(0.1, 7, 3, 0.02)}}},
    {"cosine", {optim::SGD{lr::cosine(0.5, 9)}}},
    {"warmup_cosine", {optim::AdamW{lr::cosine(0.1, 9, 3, 0.02)}}},
};

// The final weights, and each step's "loss", "grad_norm" and "lr".
Arrays train(const Backend& backend, const PlanOptions& options) {
  const Graph graph;
  const Tensor w = graph.parameter("w", pattern("w", {4, 5}).cast(DType::kFloat32));
  const Tensor b = graph.parameter("b", pattern("b", {5}).cast(DType::kFloat32));
  const Tensor prediction = ops::tanh(ops::matmul(graph.input("x", {6, 4}), w) + b);
  LocalJob job = backend.job({ops::mse_loss(prediction, graph.input("y", {6, 5}))}, options);
  Arrays series;
  for (int step = 1; step <= kOptimizerSteps; ++step) {
    job.run({{"x", pattern(fmt::format("x{}", step), {6, 4})},
             {"y", pattern(fmt::format("y{}", step), {6, 5})}});
    const Arrays outputs = job.read(PortKind::kOutput);
    for (std::string_view name : {kLossOutput, kGradNormOutput, kLearningRateOutput}) {
      Array& values =
          series.try_emplace(std::string(name.substr(1)), DType::kFloat64, Shape{kOptimizerSteps})
              .first->second;
      values.set(step - 1, outputs.at(std::string(name)).get(0));
    }
  }
  series.merge(job.read(PortKind::kParameter));
  return series;
}

void check(const Backend& backend, double tolerance) {
  const Arrays stored = stored_results("optimizers");
  size_t compared = 0;
  for (const auto& [name, options] : kCases) {
    for (const auto& [key, actual] : train(backend, options)) {
      const Array& expected = stored.at(name + "/" + key);
      EXPECT_TRUE(is_near(actual, expected, tolerance * largest_magnitude(expected)))
          << name << "/" << key;
      ++compared;
    }
  }
  EXPECT_EQ(compared, stored.size());
}

TEST(OptimizersAgainstPyTorch, OnTheReferenceDevice) { check({.compiled = false}, 1e-13); }
TEST(OptimizersAgainstPyTorch, CompiledInFloat64) { check({}, 1e-13); }
TEST(OptimizersAgainstPyTorch, CompiledInFloat32) { check({.dtype = DType::kFloat32}, 1e-5); }

}  // namespace
}  // namespace shardwright::internal
