// Each template's CUDA text, at sizes that leave tails and that split.
#include "kernels/generate.h"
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

INSTANTIATE_TEST_SUITE_P(, TemplateText, testing::Values(Runner::kEmulator, Runner::kGpu),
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
  check(sum_of_squares, {3, 40001, DType::kFloat64});
}

}  // namespace
}  // namespace shardwright::internal::codegen
