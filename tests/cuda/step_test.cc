// Training steps that were planned for CUDA, against the CPU's plan in float64.
#include <random>

#include "kernels/devices.h"
#include "runtime/exec/local_job.h"
#include "tests/cuda/harness.h"
#include "tests/cuda/model_calls.h"
#include "tests/cuda/refusals.h"

namespace shardwright::internal {
namespace {

using models::Family;

models::Config small(Family family) {
  return {.family = family,
          .layers = 2,
          .width = 32,
          .heads = 4,
          .kv_heads = family == Family::kLlama ? 2 : 4,
          .ffn = 48,
          .vocab = 56,
          .seq = 16,
          .batch = 4};
}

Arrays feeds_for(const models::Config& config) {
  std::mt19937 random(1);
  Arrays feeds;
  for (const char* name : {"tokens", "targets"}) {
    Array& ids = feeds[name] = Array(DType::kInt32, {config.batch, config.seq});
    for (int64_t i = 0; i < ids.size(); ++i)
      ids.set(i, static_cast<double>(random() % config.vocab));
  }
  feeds["targets"].set(5, -100);
  return feeds;
}

struct Training {
  Array gradients;  // Of the first step, all in one row.
  Array losses;     // Of three steps, so that the later ones show the updates.
};

Training train(const Plan& plan, const Arrays& feeds, const DeviceFactory& factory) {
  LocalJob job(plan, factory);
  std::vector<double> gradients;
  std::vector<double> losses;
  for (int step = 0; step < 3; ++step) {
    job.run(feeds);
    losses.push_back(job.read(PortKind::kOutput).at(std::string(kLossOutput)).get(0));
    if (step > 0) continue;
    for (const auto& [name, gradient] : job.read(PortKind::kGradient)) {
      for (const double value : gradient.values()) gradients.push_back(value);
    }
  }
  return {{DType::kFloat64, {std::ssize(gradients)}, gradients}, {DType::kFloat64, {3}, losses}};
}

class Step : public OnRunner {
 protected:
  static void expect_like_cpu(Family family, Precision precision, const std::string& parallel) {
    const models::Config config = small(family);
    const Arrays feeds = feeds_for(config);
    const Training expected =
        train(plan_step(config, DeviceKind::kCpu, Precision::kFp64), feeds, make_reference_device);
    const Training actual = train(plan_step(config, DeviceKind::kCuda, precision, parallel), feeds,
                                  [] { return make_device(GetParam()); });
    const bool mixed = precision == Precision::kBf16Mixed;
    const double exact = precision == Precision::kFp64 ? 1e-9 : 1e-4;
    EXPECT_LE(relative_error(actual.gradients, expected.gradients), mixed ? 2e-2 : exact);
    EXPECT_LE(relative_error(actual.losses, expected.losses), mixed ? 3e-3 : exact);
    // The updates matter to the comparison: they move the loss by far more than it allows.
    EXPECT_LT(expected.losses.get(2), 0.95 * expected.losses.get(0));
  }
};

INSTANTIATE_TEST_SUITE_P(, Step,
                         ::testing::Values(Runner::kInterpreter, Runner::kEmulator, Runner::kGpu),
                         runner_name);

TEST_P(Step, Gpt2InMixedPrecision) {
  expect_like_cpu(Family::kGpt2, Precision::kBf16Mixed, "dp=1");
}

TEST_P(Step, LlamaInMixedPrecision) {
  expect_like_cpu(Family::kLlama, Precision::kBf16Mixed, "num_micro_batches=2");
}

TEST_P(Step, Gpt2InFloat64) { expect_like_cpu(Family::kGpt2, Precision::kFp64, "dp=1"); }

TEST_P(Step, LlamaInFloat32) { expect_like_cpu(Family::kLlama, Precision::kFp32, "dp=1"); }

// The second and third steps replay the fallbacks from CUDA graphs.
class RefusedStep : public Step {
 protected:
  void SetUp() override { skip_unless_fake(); }

  // Returns the warnings.
  static std::string train_refusing(const char* refused) {
    const Refusals refusals(refused);
    ::testing::internal::CaptureStderr();
    EXPECT_NO_THROW(expect_like_cpu(Family::kGpt2, Precision::kBf16Mixed, "dp=1"));
    return ::testing::internal::GetCapturedStderr();
  }
};
INSTANTIATE_TEST_SUITE_P(, RefusedStep, ::testing::Values(Runner::kGpu), runner_name);

TEST_P(RefusedStep, TrainsWithNoEpilogue) {
  EXPECT_THAT(train_refusing("epilogue"), ::testing::HasSubstr("bias added by a separate kernel"));
}

TEST_P(RefusedStep, TrainsWithNeitherLibrary) {
  EXPECT_THAT(train_refusing("matmul,attention"),
              ::testing::AllOf(::testing::HasSubstr("the matmul of"),
                               ::testing::HasSubstr("the attention_grad of")));
}

// Threads share only host memory, so a GPU cannot run this.
class SpreadStep : public Step {};
INSTANTIATE_TEST_SUITE_P(, SpreadStep, ::testing::Values(Runner::kInterpreter), runner_name);

TEST_P(SpreadStep, InMixedPrecision) {
  for (const Family family : {Family::kGpt2, Family::kLlama}) {
    expect_like_cpu(family, Precision::kBf16Mixed, "dp=2,tp=2,pp=2,num_micro_batches=2");
  }
}

}  // namespace
}  // namespace shardwright::internal
