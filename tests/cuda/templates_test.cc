// Each template's CUDA text, at sizes that leave tails and that split.
#include <cmath>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "kernels/generate.h"
#include "runtime/exec/local_job.h"
#include "tests/cuda/emulator.h"
#include "tests/cuda/harness.h"
#include "tests/kernels/generated_cases.h"

namespace shardwright::internal::codegen {
namespace {

class TemplateText : public OnRunner {
 protected:
  static void check(Call (*make)(Matrix), Matrix matrix) {
    Call call = make(matrix);
    call.workspace_bytes = generated_workspace_bytes(call, DeviceKind::kCuda);
    expect_like_reference(GetParam(), call, random_contents(call, 0.05),
                          matrix.dtype == DType::kBFloat16 ? 1e-2 : 1e-4);
  }
};

INSTANTIATE_TEST_SUITE_P(, TemplateText, ::testing::Values(Runner::kEmulator, Runner::kGpu),
                         runner_name);

TEST_P(TemplateText, AgreesWithTheDefinition) {
  for (const auto make : {bias_gelu, bias_gelu_gradient, adamw, rotary, concat, embedding,
                          residual_norm, norm_gradient, cross_entropy, total_cross_entropy,
                          column_sum, standardize_columns, sum_of_squares, shifted_gram}) {
    check(make, {37, 101, DType::kFloat32});
    check(make, {5, 1536, DType::kBFloat16});
  }
}

TEST_P(TemplateText, AgreesOnLongRows) {
  check(cross_entropy, {2, 20008, DType::kBFloat16});
  check(cross_entropy, {2, 70001, DType::kFloat32});
  check(sum_of_squares, {3, 40001, DType::kFloat64});
}

TEST_P(TemplateText, AgreesOnPaddedRowsAndOnRandomWordsOfAnyAlignment) {
  check([](Matrix m) { return with_padded_rows(cross_entropy(m)); }, {3, 20011, DType::kBFloat16});
  check([](Matrix m) { return dropout_shard(m, 1001, false); }, {9, 24, DType::kBFloat16});
  check([](Matrix m) { return with_padded_rows(dropout_shard(m, 1001, true)); }, {9, 303});
}

// The bounds are those of core/device/call.h, and the expected values the C library's in float64.
TEST_P(TemplateText, QuickMathKeepsItsBounds) {
  const Graph graph;
  const Tensor x = graph.input("x", {4096});
  std::vector<double> values = {0, -INFINITY, INFINITY, -200, 200, NAN};
  while (values.size() < 4096) values.push_back(static_cast<double>(values.size()) / 24 - 85.01);
  const Array given(DType::kFloat32, {4096}, values);
  const auto check_each = [&](const Tensor& y, double (*exact)(double), double (*places)(double)) {
    LocalJob job(plan(y, {.device = DeviceKind::kCuda, .precision = Precision::kBf16Mixed}),
                 [] { return make_device(GetParam()); });
    job.run({{"x", given}});
    const Array result = job.read(PortKind::kOutput).begin()->second;
    for (int64_t i = 0; i < given.size(); ++i) {
      const double expected = exact(given.get(i));
      if (std::isnormal(static_cast<float>(expected))) {
        EXPECT_NEAR(result.get(i) / expected, 1, places(given.get(i)) * 0x1p-23) << given.get(i);
      } else {
        EXPECT_THAT(static_cast<float>(result.get(i)),
                    ::testing::NanSensitiveFloatEq(static_cast<float>(expected)));
      }
    }
  };
  check_each(
      ops::exp(x), [](double a) { return std::exp(a); },
      [](double a) { return 2 + 1.2 * std::abs(a); });
  check_each(
      1 / x, [](double a) { return 1 / a; }, [](double) { return 1.0; });
}

TEST(Variants, AllGiveTheSameBits) {
  if (!can_emulate()) GTEST_SKIP() << "no C++ compiler";
  const std::unique_ptr<Device> device = make_device(Runner::kEmulator);
  for (Call call : {bias_gelu({5, 1536, DType::kBFloat16}), adamw({5, 1536, DType::kBFloat16}),
                    norm_gradient({70, 256}), bias_gelu_gradient({70, 256, DType::kBFloat16}),
                    cross_entropy({2, 20008, DType::kBFloat16})}) {
    call.workspace_bytes = generated_workspace_bytes(call, DeviceKind::kCuda);
    const Contents start = random_contents(call, 0.05);
    const Contents usual = run_call(Runner::kEmulator, call, start);
    const std::vector<CudaSource> variants = generate_cuda_variants(call);
    EXPECT_EQ(variants.at(0), generate_cuda(call));
    EXPECT_GE(variants.size(), 2) << describe(call);
    for (const CudaSource& variant : variants)
      EXPECT_TRUE(run_kernel(*device, *emulate(call, variant), call, start) == usual)
          << variant.text;
  }
}

}  // namespace
}  // namespace shardwright::internal::codegen
