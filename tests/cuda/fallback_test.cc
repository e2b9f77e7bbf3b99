// What runs when cuBLASLt or cuDNN refuses a call, against the CPU's reference.
#include "core/base/error.h"
#include "kernels/cuda/source.h"
#include "tests/cuda/emulator.h"
#include "tests/cuda/harness.h"
#include "tests/cuda/library_calls.h"
#include "tests/cuda/refusals.h"

namespace shardwright::internal {
namespace {

using enum DType;
using ::testing::AllOf;
using ::testing::HasSubstr;

// Our attention computes in float32, so only the last rounding to bfloat16 may differ.
constexpr double kLastPlace = 0x1p-7;

Attrs window(const Shape& stride, const Shape& padding, const Shape& dilation) {
  return {{"stride", stride}, {"padding", padding}, {"dilation", dilation}};
}

// The text of the handwritten kernels, in the emulator.
class FallbackText : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!can_emulate()) GTEST_SKIP() << "no C++ compiler";
  }

  static Contents run(const Call& call, const Contents& start) {
    return run_kernel(*make_device(Runner::kEmulator), *emulate(call), call, start);
  }
};

TEST_F(FallbackText, MatMul) {
  for (const Call& call :
       {matmul(kFloat32, kFloat32, {2, 70, 130, 37}, kWithBias, 1),
        matmul(kBFloat16, kBFloat16, {1, 33, 65, 1}, kTransposedA | kWithBias | kAccumulating, 1),
        matmul(kFloat16, kFloat16, {3, 1, 40, 20}, kTransposedA | kTransposedB)})
    expect_right(run, call);
  Call shared_weights = matmul(kFloat64, kFloat64, {3, 17, 1, 50}, kTransposedB);
  shared_weights.inputs[1].strides[0] = 0;
  expect_right(run, shared_weights);
}

TEST_F(FallbackText, MatMulWithLongSumsIsSplit) {
  const Call call = matmul(kBFloat16, kFloat32, {2, 70, 9, 1111}, kWithBias | kAccumulating, 3);
  EXPECT_EQ(cuda_source(call).launches.size(), 2);
  expect_right(run, call);
}

TEST_F(FallbackText, GroupedStridedDilatedConvolution) {
  for (const Call& call :
       convolutions(kBFloat16, {3, 6, 23, 18}, {4, 3, 3, 2}, window({2, 1}, {1, 2}, {1, 3})))
    expect_right(run, call);
}

TEST_F(FallbackText, ConvolutionInOneAndThreeDimensions) {
  for (const Call& call : convolutions(kFloat32, {2, 70, 12}, {66, 70, 2}, window({3}, {0}, {1})))
    expect_right(run, call);
  for (const Call& call : convolutions(kFloat64, {2, 3, 4, 5, 6}, {3, 1, 2, 3, 1},
                                       window({1, 2, 3}, {1, 1, 2}, {2, 1, 1})))
    expect_right(run, call);
}

// The second document starts past a whole tile of keys.
TEST_F(FallbackText, PackedGroupedAttention) {
  expect_right(run, attention({.query = {2, 131, 4, 24}, .kv_heads = 2, .packed = true}),
               kLastPlace);
}

TEST_F(FallbackText, AttentionWithTheWidestHeads) {
  expect_right(run, attention({.query = {1, 70, 1, 256}}), kLastPlace);
}

TEST_F(FallbackText, AttentionOverMoreKeysThanQueries) {
  expect_right(run, attention({.query = {2, 5, 2, 72}, .kv_heads = 2, .causal = false, .keys = 99}),
               kLastPlace);
}

TEST(Fallback, ScratchIsBoundedAndAttentionFitsItsPlannedWorkspace) {
  const auto [forward, backward, masks] =
      attention({.query = {1, 1 << 17, 32, 128}, .kv_heads = 8});
  EXPECT_EQ(cuda_scratch_bytes(forward), 0);
  EXPECT_EQ(cuda_scratch_bytes(backward), 0);
  for (const int64_t side : {1, 64, 1024, 1 << 15}) {
    EXPECT_LE(cuda_scratch_bytes(matmul(kFloat64, kFloat64, {1, side, side, 1 << 20}, 0)),
              16 << 20);
  }
}

TEST(Fallback, SaysWhatItCannotRun) {
  EXPECT_THAT([] { cuda_source({.kind = CallKind("lapack")}); },
              ::testing::ThrowsMessage<Error>(HasSubstr("a lapack call has no CUDA text")));
  EXPECT_THAT(
      [] {
        cuda_source(matmul(kFloat32, kFloat32, {1, 1 << 22, 1 << 22, 1}, 0));
      },
      ::testing::ThrowsMessage<ValueError>(HasSubstr("at most 2^31 - 1")));
}

// The device's choice of a fallback, on a fake GPU whose libraries are told to refuse.
class Refused : public OnFakeGpu {
 protected:
  // Returns what was printed meanwhile.
  template <typename Calls>
  static std::string check(const char* refused, const Calls& calls) {
    const Refusals refusals(refused);
    ::testing::internal::CaptureStderr();
    expect_right(GetParam(), calls);
    return ::testing::internal::GetCapturedStderr();
  }
};
INSTANTIATE_TEST_SUITE_P(, Refused, ::testing::Values(Runner::kGpu), runner_name);

TEST_P(Refused, TheBiasEpilogueBecomesAKernel) {
  for (const Call& call : {matmul(kBFloat16, kBFloat16, {2, 5, 24, 8}, kWithBias, 1),
                           matmul(kFloat32, kFloat32, {1, 9, 8, 3}, kWithBias | kAccumulating)}) {
    EXPECT_THAT(
        check("epilogue", call),
        HasSubstr("with its bias added by a separate kernel: cuBLASLt does not support it"));
  }
  EXPECT_EQ(check("epilogue", matmul(kFloat32, kFloat32, {1, 9, 8, 3}, 0)), "");
}

TEST_P(Refused, MatMul) {
  EXPECT_THAT(check("matmul", matmul(kBFloat16, kFloat32, {1, 20, 9, 600}, kWithBias, 1)),
              HasSubstr("kernel of Shardwright's own: cuBLASLt has no algorithm for it"));
}

TEST_P(Refused, Attention) {
  EXPECT_THAT(
      check("attention", attention({.query = {1, 128, 2, 8}, .packed = true})),
      AllOf(HasSubstr("the attention of"), HasSubstr("the attention_grad of"), HasSubstr("cuDNN")));
}

TEST_P(Refused, Convolution) {
  for (const Call& call :
       convolutions(kFloat32, {2, 4, 20, 20}, {6, 4, 3, 3}, window({1}, {1}, {1})))
    EXPECT_THAT(check("convolution", call),
                AllOf(HasSubstr("the convolve of"), HasSubstr("cuDNN")));
}

TEST_P(Refused, EqualLayersShareOneKernelAndOneWarning) {
  const Refusals refusals("matmul");
  std::vector<Call> layers(3, matmul(kFloat32, kFloat32, {1, 4, 6, 8}, 0));
  layers[0].name = "layer0";
  layers[1].name = "layer1";
  layers[1].outputs[0].buffer = 7;
  layers[2].inputs[0].offset = 1;
  const std::unique_ptr<Device> device = make_device(GetParam());
  ::testing::internal::CaptureStderr();
  const auto kernels =
      device->prepare(std::vector<const Call*>{&layers[0], &layers[1], &layers[2]});
  EXPECT_EQ(::testing::internal::GetCapturedStderr(),
            "shardwright: warning: the matmul of float32[1, 4, 8], float32[1, 8, 6], first in "
            "\"layer0\", runs as a slower kernel of Shardwright's own: cuBLASLt has no algorithm "
            "for it\n");
  EXPECT_EQ(kernels[0], kernels[1]);
}

}  // namespace
}  // namespace shardwright::internal
