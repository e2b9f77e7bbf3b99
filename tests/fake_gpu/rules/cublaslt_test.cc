// The stand-in for cuBLASLt computes what the descriptors say, and refuses what the manual does.
#include <cublasLt.h>

#include "tests/fake_gpu/rules/fixture.h"

namespace fake_gpu {
namespace {

constexpr uint64_t kWorkspaceBytes = 1 << 20;

// In column-major order, A is [[1, 3, 5], [2, 4, 6]] with a gap after each column, and B is given
// as its transpose, [[1, 10, 100]].
class FakeCublasLt : public OnFakeGpu {
 protected:
  void SetUp() override {
    OnFakeGpu::SetUp();
    if (IsSkipped()) return;
    ASSERT_EQ(cublasLtCreate(&handle), CUBLAS_STATUS_SUCCESS);
    cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    set(CUBLASLT_MATMUL_DESC_TRANSB, int32_t{CUBLAS_OP_T});
    a = upload({1, 2, -1, 3, 4, -1, 5, 6}, stream);
    b = upload({1, 10, 100}, stream);
    d = upload({1000, 2000}, stream);
    workspace = allocate(kWorkspaceBytes / sizeof(float));
  }

  static cublasLtMatrixLayout_t layout(int rows, int columns, int leading,
                                       cudaDataType_t type = CUDA_R_32F) {
    cublasLtMatrixLayout_t made = nullptr;
    cublasLtMatrixLayoutCreate(&made, type, rows, columns, leading);
    return made;
  }

  void set(cublasLtMatmulDescAttributes_t attribute, auto value) {
    cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof(value));
  }

  cublasStatus_t find() {
    cublasLtMatmulPreference_t wishes = nullptr;
    cublasLtMatmulPreferenceCreate(&wishes);
    cublasLtMatmulPreferenceSetAttribute(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                         &kWorkspaceBytes, sizeof(kWorkspaceBytes));
    return cublasLtMatmulAlgoGetHeuristic(handle, operation, a_layout, b_layout, d_layout, d_layout,
                                          wishes, 1, &result, &found);
  }

  cublasStatus_t multiply(size_t workspace_bytes = kWorkspaceBytes) {
    const float alpha = 2;
    const float beta = 1;
    EXPECT_EQ(find(), CUBLAS_STATUS_SUCCESS);
    const cublasStatus_t status =
        cublasLtMatmul(handle, operation, &alpha, a, a_layout, b, b_layout, &beta, d, d_layout, d,
                       d_layout, &result.algo, workspace, workspace_bytes, stream);
    cudaStreamSynchronize(stream);
    return status;
  }

  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDesc_t operation = nullptr;
  cublasLtMatrixLayout_t a_layout = layout(2, 3, 3);
  cublasLtMatrixLayout_t b_layout = layout(1, 3, 1);
  cublasLtMatrixLayout_t d_layout = layout(2, 1, 2);
  float *a = nullptr, *b = nullptr, *d = nullptr, *workspace = nullptr;
  cublasLtMatmulHeuristicResult_t result{};
  int found = 0;
};

TEST_F(FakeCublasLt, ComputesWhatTheDescriptorsSay) {
  set(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
  set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, upload({0.5, 0.25}, stream));
  ASSERT_EQ(multiply(), CUBLAS_STATUS_SUCCESS);
  EXPECT_THAT(download(d, 2, stream), testing::ElementsAre(2 * 531 + 1000.5, 2 * 642 + 2000.25));
}

TEST_F(FakeCublasLt, RefusesSizesAndTypesThatDoNotFit) {
  a_layout = layout(2, 3, 1);
  EXPECT_EQ(find(), CUBLAS_STATUS_INVALID_VALUE);
  a_layout = layout(3, 2, 3);
  EXPECT_EQ(find(), CUBLAS_STATUS_INVALID_VALUE);
  a_layout = layout(2, 3, 3, CUDA_R_16BF);
  EXPECT_EQ(find(), CUBLAS_STATUS_NOT_SUPPORTED);
}

TEST_F(FakeCublasLt, NeedsItsWorkspaceAndThePromisedAlignment) {
  EXPECT_EQ(multiply(16), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_UNDEFINED(multiply(2 * kWorkspaceBytes), "workspace: .* no device allocation");
  b = allocate(4) + 1;
  EXPECT_UNDEFINED(multiply(), "less aligned than promised");
}

TEST_F(FakeCublasLt, CanBeToldToFindNothing) {
  setenv("FAKE_GPU_REFUSE", "matmul", 1);
  EXPECT_EQ(find(), CUBLAS_STATUS_SUCCESS);
  unsetenv("FAKE_GPU_REFUSE");
  EXPECT_EQ(found, 0);
}

}  // namespace
}  // namespace fake_gpu
