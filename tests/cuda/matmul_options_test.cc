// Steps whose matmuls have padded or copied operands, or use TF32, against plain arithmetic.
#include "kernels/library/matmul.h"
#include "tests/arrays.h"
#include "tests/cuda/harness.h"

namespace shardwright::internal {
namespace {

class OddSizes : public OnRunner {
 protected:
  // Compares the gradients of the second step, which reads the weight cache that the first wrote.
  static void expect_like_float64(const Tensor& loss, const Arrays& feeds, int micro_batches) {
    const auto second_step = [&](const Plan& step, const DeviceFactory& factory) {
      LocalJob job(step, factory);
      job.run(feeds);
      job.run(feeds);
      return job.read(PortKind::kGradient);
    };
    PlanOptions options{.optimizer = optim::SGD{.lr = 0.1}, .num_micro_batches = micro_batches};
    options.precision = Precision::kFp64;
    options.device = DeviceKind::kCpu;
    const Arrays expected = second_step(plan(loss, options), {});
    options.precision = Precision::kBf16Mixed;
    options.device = DeviceKind::kCuda;
    const Plan step = plan(loss, options);
    for (const Call& call : PlanAccess::get(step).data->program_of(0).calls)
      EXPECT_FALSE(is_misaligned_matmul(call, make_target(DeviceKind::kCuda))) << describe(call);
    for (const auto& [name, gradient] : second_step(step, [] { return make_device(GetParam()); }))
      EXPECT_LE(relative_error(gradient, expected.at(name)), 2e-2) << name;
  }
};

INSTANTIATE_TEST_SUITE_P(, OddSizes, ::testing::Values(Runner::kInterpreter, Runner::kGpu),
                         runner_name);

TEST_P(OddSizes, PaddedActivationsWeightsAndGradientsTrain) {
  const Graph graph;
  const Tensor hidden =
      ops::matmul(graph.input("x", {12, 13}), graph.parameter("up", {13, 21}, init::normal(0.3)));
  const Tensor bias = graph.parameter("bias", {21}, init::normal(0.3));
  const Tensor logits = ops::matmul(ops::dropout(ops::tanh(hidden + bias), 0.2),
                                    graph.parameter("head", {21, 259}, init::normal(0.3)));
  const Tensor loss = ops::cross_entropy(logits, graph.input("y", {12}, DType::kInt32));
  const Arrays feeds = {{"x", testing::random_array({12, 13}, 1, DType::kFloat32)},
                        {"y", testing::random_ids({12}, 259, 2)}};
  for (const int micro_batches : {1, 2}) expect_like_float64(loss, feeds, micro_batches);
}

class LargeMatmul : public OnRunner {};
INSTANTIATE_TEST_SUITE_P(, LargeMatmul, ::testing::Values(Runner::kGpu), runner_name);

// With 10 bits of mantissa, 1 + 2^-12 is 1. The odd rows of feeds and outputs cannot be padded.
TEST_P(LargeMatmul, Tf32RoundsItsOperandsWhichAreAlignedCopies) {
  constexpr int64_t kSide = 827;
  const Graph graph;
  const Tensor product =
      ops::matmul(graph.input("a", {kSide, kSide}), graph.input("b", {kSide, kSide}));
  Arrays feeds = {{"a", Array(DType::kFloat32, {kSide, kSide})},
                  {"b", testing::random_ids({kSide, kSide}, 100, 1).cast(DType::kFloat32)}};
  for (int64_t i = 0; i < kSide; ++i) feeds["a"].set(i * kSide + i, 1 + 0x1p-12);
  for (const Precision precision : {Precision::kTf32, Precision::kFp32}) {
    const bool is_tf32 = precision == Precision::kTf32;
    const Plan step = plan(product, {.device = DeviceKind::kCuda, .precision = precision});
    const std::vector<Call>& calls = PlanAccess::get(step).data->program_of(0).calls;
    EXPECT_EQ(std::ranges::count(calls, CallKind::kCopy, &Call::kind), is_tf32 ? 3 : 0);
    LocalJob job(step, [] { return make_device(GetParam()); });
    job.run(feeds);
    std::vector<double> expected = feeds["b"].values();
    for (double& value : expected) value *= is_tf32 ? 1 : 1 + 0x1p-12;
    EXPECT_TRUE(job.read(PortKind::kOutput).at(output_name(0)).values() == expected) << is_tf32;
  }
}

}  // namespace
}  // namespace shardwright::internal
