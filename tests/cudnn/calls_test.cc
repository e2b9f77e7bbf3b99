// Attention and convolutions through the CUDA module and cuDNN's graphs, against the CPU's kernels.
#include "kernels/devices.h"
#include "kernels/library/cudnn_attention.h"
#include "tests/cuda/library_calls.h"
#include "tests/cudnn/fixture.h"

namespace shardwright::internal {
namespace {

using enum DType;
using testing::Contains;
using testing::Each;
using ::testing::HasSubstr;
using testing::Not;
using testing::SizeIs;

Attrs sliding(const Shape& stride, const Shape& padding, const Shape& dilation) {
  return {{"stride", stride}, {"padding", padding}, {"dilation", dilation}};
}

// A layer of a ResNet, for which cuDNN would like tensor cores, atomics and a workspace.
std::vector<Call> resnet_layer(DType dtype) {
  return convolutions(dtype, {4, 64, 14, 14}, {64, 64, 3, 3}, sliding({1, 1}, {1, 1}, {1, 1}));
}

Call deterministic(Call call) {
  call.attrs["deterministic"] = true;
  return call;
}

class CudnnCall : public CudnnTest {
 protected:
  // A fallback would be right too, so these also check who ran the calls. This gives cuDNN's plans.
  std::vector<std::string> expect_right_from_cudnn(const std::vector<Call>& calls) {
    for (const Call& call : calls) expect_right(Runner::kGpu, call);
    std::vector<std::string> plans = log_.take("cudnn plan");
    EXPECT_THAT(plans, SizeIs(calls.size())) << describe(calls[0]);
    return plans;
  }

  void expect_right_from_cudnn(const AttentionCalls& calls) {
    expect_right(Runner::kGpu, calls);
    EXPECT_THAT(log_.take("cudnn execute attention"), SizeIs(2)) << describe(calls.forward);
  }

  // The engines that run while a new kernel is tuned, and then for one launch.
  std::pair<std::set<std::string>, std::string> tune(const Call& call) {
    const std::unique_ptr<Device> device = make_cuda_device(0);
    struct Tuning final : Kernel {
      void launch(const Operands& operands) override {
        kernel->tune(operands);
        kernel->launch(operands);
      }
      std::shared_ptr<Kernel> kernel;
    } tuning;
    tuning.kernel = device->prepare(std::vector{&call})[0];
    run_kernel(*device, tuning, call, random_contents(call));
    const std::vector<std::string> runs = log_.take("cudnn execute");
    return {{runs.begin(), runs.end() - 1}, runs.back()};
  }
};

TEST_F(CudnnCall, ConvolutionsOfEveryType) {
  for (const DType dtype : {kFloat16, kBFloat16, kFloat32, kFloat64}) {
    expect_right_from_cudnn(
        convolutions(dtype, {2, 8, 9, 12}, {16, 8, 3, 2}, sliding({2, 1}, {1, 0}, {1, 1})));
  }
}

TEST_F(CudnnCall, ConvolutionsOfEveryShape) {
  for (const DType dtype : {kBFloat16, kFloat32}) {
    for (const std::vector<Call>& calls : {
             convolutions(dtype, {3, 4, 17}, {6, 4, 5}, sliding({2}, {3}, {2})),
             convolutions(dtype, {2, 6, 10, 7}, {9, 2, 3, 2}, sliding({1, 2}, {2, 1}, {2, 3})),
             convolutions(dtype, {2, 8, 8, 8}, {8, 1, 3, 3}, sliding({2, 2}, {1, 1}, {1, 1})),
             convolutions(dtype, {1, 1, 5, 1}, {1, 1, 1, 1}, sliding({3, 1}, {2, 0}, {1, 1})),
             convolutions(dtype, {2, 4, 5, 6, 7}, {6, 2, 2, 3, 1},
                          sliding({1, 2, 3}, {1, 0, 2}, {2, 1, 1})),
         }) {
      expect_right_from_cudnn(calls);
    }
  }
}

TEST_F(CudnnCall, ConvolutionsOfOperandsThatStartAnywhere) {
  for (const DType dtype : {kBFloat16, kFloat32}) {
    std::vector<Call> calls = resnet_layer(dtype);
    for (Call& call : calls) {
      call.inputs[0].offset = 1;
      call.inputs[1].offset = 2;
      call.outputs[0].offset = 3;
    }
    expect_right_from_cudnn(calls);
  }
}

TEST_F(CudnnCall, OnlySixteenBitConvolutionsUseTensorCores) {
  EXPECT_THAT(expect_right_from_cudnn(resnet_layer(kBFloat16)), Each(HasSubstr("tensor-cores")));
  EXPECT_THAT(expect_right_from_cudnn(resnet_layer(kFloat32)),
              Each(Not(HasSubstr("tensor-cores"))));
}

TEST_F(CudnnCall, DeterministicConvolutionsUseNoAtomics) {
  std::vector<Call> calls = resnet_layer(kFloat64);
  EXPECT_THAT(expect_right_from_cudnn(calls), Contains(HasSubstr("nondeterministic")));
  std::ranges::transform(calls, calls.begin(), deterministic);
  EXPECT_THAT(expect_right_from_cudnn(calls), Each(Not(HasSubstr("nondeterministic"))));
}

TEST_F(CudnnCall, ConvolutionsKeepToTheirWorkspace) {
  std::vector<Call> calls = resnet_layer(kBFloat16);
  for (Call& call : calls) call.workspace_bytes = 1 << 14;
  EXPECT_THAT(refusals_of(calls), testing::IsEmpty());
  expect_right_from_cudnn(calls);
}

TEST_F(CudnnCall, AttentionOfEveryForm) {
  for (const AttentionForm& form : std::vector<AttentionForm>{
           {.query = {2, 128, 9, 64}, .kv_heads = 3},
           {.query = {2, 50, 4, 16}, .kv_heads = 4},
           {.query = {1, 37, 1, 8}, .kv_heads = 1},
           {.query = {2, 24, 4, 32}, .kv_heads = 2, .causal = false, .keys = 40}}) {
    expect_right_from_cudnn(attention(form));
  }
}

TEST_F(CudnnCall, DeterministicAttention) {
  AttentionCalls calls = attention({.query = {2, 128, 4, 32}, .kv_heads = 2});
  calls.backward = deterministic(calls.backward);
  calls.backward.workspace_bytes =
      cudnn_attention_workspace_bytes(calls.backward, make_target(DeviceKind::kCuda));
  expect_right_from_cudnn(calls);
}

TEST_F(CudnnCall, AttentionThatNeedsMoreThanItsWorkspaceGetsScratchMemory) {
  AttentionCalls calls = attention({.query = {1, 128, 2, 64}});
  calls.backward.workspace_bytes = 0;
  expect_right_from_cudnn(calls);
}

TEST_F(CudnnCall, AttentionOnHeadsThatAreNotAlignedFallsBack) {
  Call call = attention({.query = {1, 16, 2, 16}}).forward;
  call.inputs[0].offset += 4;
  expect_like_reference(Runner::kGpu, call, random_contents(call), 2e-2);
  EXPECT_THAT(log_.take("cudnn"), testing::IsEmpty());
}

TEST_F(CudnnCall, ARefusedConvolutionFallsBack) {
  const Refusals refusals("convolution");
  expect_right(Runner::kGpu,
               convolutions(kFloat32, {1, 2, 6}, {2, 2, 3}, sliding({1}, {0}, {1}))[0]);
  EXPECT_THAT(log_.take("cudnn"), testing::IsEmpty());
}

TEST_F(CudnnCall, TheFirstThreeEnginesAreTimedOnceUnlessItIsDeterministic) {
  const ScratchFolder cache;
  const ScopedVariable variable("SHARDWRIGHT_CACHE", cache.path());
  for (const Call& call : {attention({{1, 32, 2, 64}}).forward, resnet_layer(kFloat32)[0]}) {
    const auto [timed, chosen] = tune(call);
    EXPECT_THAT(timed, testing::AllOf(SizeIs(3), Contains(chosen)));
    EXPECT_THAT(tune(call), testing::Pair(testing::IsEmpty(), chosen));
    EXPECT_THAT(tune(deterministic(call)).first, testing::IsEmpty());
  }
}

TEST_F(CudnnCall, ACudnnThatIsTooOldIsAnError) {
  const Call call = attention({{1, 128, 2, 64}}).forward;
  const auto prepare_with = [&](const char* version) {
    const ScopedVariable variable("FAKE_GPU_CUDNN_VERSION", version);
    make_cuda_device(0)->prepare(std::vector{&call});
  };
  EXPECT_THAT([&] { prepare_with("91500"); },
              testing::ThrowsMessage<Error>(
                  HasSubstr("cuDNN 9.15.1 or later, and this process has loaded 9.15.0")));
  prepare_with("91501");
  EXPECT_THAT(log_.take("cudnn plan"), SizeIs(1));
}

}  // namespace
}  // namespace shardwright::internal
