// What a build with the CUDA Toolkit can check without a GPU.
#include <gmock/gmock.h>

#include "core/io/shared_library.h"
#include "kernels/call_cost.h"
#include "kernels/cuda/compile.h"
#include "kernels/cuda/module.h"
#include "kernels/cuda/resources.h"
#include "kernels/cuda/source.h"
#include "tests/cuda/library_calls.h"
#include "tests/cuda/model_calls.h"
#include "tests/cuda/type_cases.h"
#include "tests/files.h"
#include "tests/oracle/op_cases.h"

namespace shardwright::internal {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int kHopper = 90;

void expect_compiled(const std::vector<Call>& calls) {
  std::vector<std::string> texts;
  texts.reserve(calls.size());
  for (const Call& call : calls) texts.push_back(cuda_source(call).text);
  const auto cubins = compile_cubins(texts, kHopper);
  ASSERT_GE(cubins.size(), 4);
  for (size_t i = 0; i < calls.size(); ++i) {
    const std::string cubin = file_contents(cubins.at(texts[i]));
    for (const CudaLaunch& launch : cuda_source(calls[i]).launches) {
      EXPECT_NE(cubin.find(".text." + launch.entry), std::string::npos) << calls[i].name;
      EXPECT_LE(launch.block[0] * launch.block[1] * launch.block[2], 1024) << calls[i].name;
    }
  }
}

TEST(Nvrtc, CompilesEveryKernelOfGpt2At124M) { expect_compiled(distinct_kernels("gpt2-124m")); }
TEST(Nvrtc, CompilesEveryKernelOfLlamaMini) { expect_compiled(distinct_kernels("llama-mini")); }
TEST(Nvrtc, CompilesScatterAdds) { expect_compiled(scatter_adds()); }
TEST(Nvrtc, CompilesCopies) { expect_compiled(copies()); }

// A model's sizes, the widest heads, and tensors that need 64-bit offsets.
TEST(Nvrtc, FallbacksStayInRegisters) {
  const auto [forward, backward, masks] =
      attention({.query = {2, 8192, 16, 256}, .kv_heads = 8, .packed = true});
  const Attrs window = {{"stride", Shape{2}}, {"padding", Shape{1}}, {"dilation", Shape{1}}};
  std::vector<Call> calls =
      convolutions(DType::kBFloat16, {256, 64, 56, 56}, {128, 64, 3, 3}, window);
  calls.insert(calls.end(),
               {forward, backward,
                matmul(DType::kBFloat16, DType::kBFloat16, {1, 49152, 50257, 768}, kWithBias)});
  for (const Call& call : calls) {
    const CudaSource source = cuda_source(call);
    const std::map<std::string, Resources> entries = resources_of(source.text, kHopper);
    for (const CudaLaunch& launch : source.launches) {
      EXPECT_GT(entries.at(launch.entry).registers, 0) << describe(call);
      EXPECT_EQ(entries.at(launch.entry).stack_bytes, 0) << launch.entry << ", " << describe(call);
    }
  }
}

// NVRTC's own cache needs a driver, so only there can the second report be empty.
TEST(Nvrtc, ReportsRegistersForATextThatItHasSeenBefore) {
  const CudaSource source = cuda_source(copies()[0]);
  for (int time = 0; time < 2; ++time)
    EXPECT_GT(resources_of(source.text, kHopper).at(source.launches[0].entry).registers, 0);
}

TEST(Nvrtc, LargeKernelsStayInRegistersAndMoveSixteenBytesAtATime) {
  int checked = 0;
  for (const char* preset : {"gpt2-124m", "llama-1b"}) {
    for (const Call& call : distinct_kernels(preset)) {
      // One with no input draws first weights.
      if (call.kind != CallKind::kGenerated || call.inputs.empty() || memory_bytes(call) < 64 << 20)
        continue;
      const CudaSource source = cuda_source(call);
      Resources used = resources_of(source.text, kHopper).at(source.launches[0].entry);
      EXPECT_GT(used.registers, 0) << call.name;
      EXPECT_EQ(used.stack_bytes, 0) << call.name;
      EXPECT_GT(used.accesses[16], 0) << call.name;
      ++checked;
    }
  }
  EXPECT_GE(checked, 20);
}

TEST(Nvrtc, CompilesEveryVariantOfTheLargeKernels) {
  std::vector<std::string> texts;
  for (const Call& call : distinct_kernels("gpt2-124m")) {
    const std::vector<CudaSource> variants = cuda_variants(call);
    for (size_t variant = 1; variant < variants.size(); ++variant)
      texts.push_back(variants[variant].text);
  }
  EXPECT_THAT(texts, testing::Contains(HasSubstr(") prefetch(&in0[")));
  EXPECT_GE(compile_cubins(texts, kHopper).size(), 10);
}

TEST(Nvrtc, CompilesEveryOperationInEveryType) {
  std::vector<Call> calls;
  for (const TypeCase& each : type_cases()) calls.push_back(each.call);
  expect_compiled(calls);
}

TEST(Nvrtc, CompilesEveryOp) {
  for (const std::string& family : op_families()) {
    CaseGraph all(DType::kFloat32);
    for (const OpCase& one : op_cases(family)) all.add(one);
    expect_compiled(distinct_kernels(all.planned({.device = DeviceKind::kCuda})));
  }
}

TEST(Nvrtc, CompilesComparisonsWithANumberInEveryType) {
  const Graph graph;
  std::vector<Tensor> results;
  for (int number = 0; number <= static_cast<int>(DType::kFloat64); ++number) {
    const auto dtype = static_cast<DType>(number);
    const Tensor x = graph.input(to_string(dtype), {64}, dtype);
    results.insert(results.end(), {x <= 2.5, x > -1, x.eq(UINT64_MAX)});
  }
  expect_compiled(distinct_kernels(plan(results, {.device = DeviceKind::kCuda})));
}

TEST(Nvrtc, CompilesForEachArchitectureApart) {
  const std::string text = cuda_source(copies()[0]).text;
  EXPECT_NE(file_contents(compile_cubins({text}, 80).at(text)),
            file_contents(compile_cubins({text}, kHopper).at(text)));
}

TEST(Nvrtc, AFailureShowsTheLog) {
  EXPECT_THAT([] { compile_cubins({"__global__ void f() { no_such_name(); }"}, kHopper); },
              ThrowsMessage<Error>(AllOf(HasSubstr("sm_90"), HasSubstr("no_such_name"))));
}

// Loading binds every symbol that the module takes from NVIDIA's libraries.
TEST(CudaModule, LoadsWithoutADriverAndItsErrorsReachTheCaller) {
  const auto* module =
      static_cast<const CudaModule*>(module_symbol("cuda", "shardwright_cuda_module"));
  EXPECT_THAT([&] { module->make_device(1000); },
              ThrowsMessage<Error>(HasSubstr("could not select its GPU")));
}

TEST(Module, ThatIsMissingIsNamed) {
  EXPECT_THAT([] { module_symbol("absent", "anything"); },
              ThrowsMessage<Error>(HasSubstr("lib/libshardwright_absent.so")));
}

}  // namespace
}  // namespace shardwright::internal
