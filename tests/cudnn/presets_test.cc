// The real cuDNN takes every attention graph of the presets for an H100, in the planned workspace.
#include <fmt/format.h>

#include <numeric>

#include "core/ops/ops.h"
#include "models/parallel.h"
#include "tests/cuda/library_calls.h"
#include "tests/cudnn/fixture.h"

namespace shardwright::internal {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::IsEmpty;

// Whole and under tensor parallelism, with and without "deterministic".
std::vector<Call> attention_calls_of(const std::string& preset, bool packed) {
  models::Config config = models::preset(preset);
  config.packed = packed;
  config.layers = 1;  // Every layer has the same attention.
  const int64_t tp = std::gcd(config.kv_heads, 8);
  std::vector<Call> calls;
  // The first has the largest calls that a job can have, and the second the smallest.
  for (const std::string& text :
       {std::string("dp=1,num_micro_batches=1"), fmt::format("tp={},micro_batch_size=1", tp)}) {
    const models::LanguageModel model = models::build(config);
    const models::Parallel degrees = models::parse_parallel(text, 0, config.batch);
    models::mark(model, degrees);
    for (const bool deterministic : {false, true}) {
      add_cudnn_calls(plan(model.loss, {.optimizer = optim::AdamW{},
                                        .devices = degrees.devices(),
                                        .num_micro_batches = degrees.num_micro_batches,
                                        .device = DeviceKind::kCuda,
                                        .precision = Precision::kBf16Mixed,
                                        .deterministic = deterministic}),
                      calls);
    }
  }
  return calls;
}

class Acceptance : public CudnnTest {};

void expect_presets_accepted(bool packed) {
  for (const std::string& preset : models::preset_names()) {
    const std::vector<Call> calls = attention_calls_of(preset, packed);
    // Each of the four plans has attention and its gradient, so none has gone without cuDNN.
    EXPECT_EQ(calls.size(), 8) << preset;
    EXPECT_THAT(refusals_of(calls), IsEmpty()) << preset;
  }
}

TEST_F(Acceptance, OfEveryPreset) { expect_presets_accepted(/*packed=*/false); }

// NVRTC takes a second or two for the kernels around each masked call, so CI leaves this out.
TEST_F(Acceptance, SweepOfEveryPresetWithDocuments) { expect_presets_accepted(/*packed=*/true); }

// Channels-last engines need no copy of the image, which is 98 MiB here.
TEST_F(Acceptance, OfConvolutionsInASmallWorkspace) {
  const Graph graph;
  Tensor x = graph.input("x", {256, 64, 56, 56});
  for (const int64_t groups : {1, 64, 4, 1}) {
    const Shape shape = {64, 64 / groups, 3, 3};
    const std::string name = fmt::format("w{}", graph.parameters().size());
    x = ops::relu(
        ops::Conv({.padding = {1}}, groups)(x, graph.parameter(name, shape, init::zeros())));
  }
  std::vector<Call> calls;
  add_cudnn_calls(plan(x.mean(), {.optimizer = optim::SGD{},
                                  .device = DeviceKind::kCuda,
                                  .precision = Precision::kBf16Mixed}),
                  calls);
  // Three kinds of layer, each with its two gradients.
  EXPECT_EQ(calls.size(), 9);
  for (const Call& call : calls) EXPECT_LE(call.workspace_bytes, 32 << 20) << describe(call);
  EXPECT_THAT(refusals_of(calls), IsEmpty());
}

// tests/long/test_cudnn_compiles.py has cuDNN compile those of the presets.
TEST_F(Acceptance, GoesAsFarAsCompiledKernels) {
  const ScopedVariable compile("FAKE_GPU_CUDNN_COMPILE", "1");
  const auto [forward, backward, masks] =
      attention({{2, 128, 9, 64}, 3, /*causal=*/true, /*packed=*/true});
  EXPECT_THAT(refusals_of({forward, backward}), IsEmpty());
}

TEST_F(Acceptance, FailsOnAFallback) {
  const Refusals refusals("attention");
  EXPECT_THAT(refusals_of({attention({{1, 128, 2, 64}}).forward}),
              ElementsAre(HasSubstr("cuDNN refuses")));
}

TEST_F(Acceptance, FailsOnMemoryOutsideThePlan) {
  Call call = attention({{1, 128, 2, 64}}).backward;
  call.workspace_bytes = 1024;
  EXPECT_THAT(refusals_of({call}), ElementsAre(HasSubstr("where 1024 are planned")));
}

TEST_F(Acceptance, OfHeadsOf256OnAnH100) {
  const auto [forward, backward, masks] = attention({{1, 128, 2, 256}});
  EXPECT_THAT(refusals_of({forward, backward}), IsEmpty());
}

// A process has one model of GPU, so the A100 needs a child.
TEST_F(Acceptance, OfHeadsOf256OnAnA100LacksTheGradient) {
  const ScopedVariable model("FAKE_GPU_MODEL", "a100");
  const auto count_refusals = [] {
    const auto [forward, backward, masks] = attention({{1, 128, 2, 256}});
    const Call narrower = attention({{1, 128, 2, 128}}).backward;
    fmt::print(stderr, "{} of the gradient, {} of the rest\n", refusals_of({backward}).size(),
               refusals_of({forward, narrower}).size());
    std::exit(0);
  };
  EXPECT_EXIT(count_refusals(), testing::ExitedWithCode(0),
              "less than or equal to 128.*1 of the gradient, 0 of the rest");
}

}  // namespace
}  // namespace shardwright::internal
