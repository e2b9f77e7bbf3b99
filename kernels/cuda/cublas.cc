// Matmuls (GEMM), through cuBLASLt. It is column-major, and a row-major matrix read that way is
// its own transpose. So it is asked for c' = b' a'.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/cuda/kernels.h"
#include "kernels/tuning.h"

namespace shardwright::internal {
namespace {

// What NVIDIA recommends for Hopper and later.
constexpr uint64_t kWorkspaceBytes = uint64_t{32} << 20;
constexpr int kAlgorithmsToTime = 8;

using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(fmt::format("cuBLASLt failed: {}", cublasLtGetStatusString(status)));
}

// Sets an attribute of any of the descriptors. `value` must have the attribute's exact type.
template <typename Setter, typename Descriptor, typename Attribute, typename Value>
void set(Setter setter, const Descriptor& descriptor, Attribute attribute, Value value) {
  check(setter(descriptor.get(), attribute, &value, sizeof(Value)));
}

cudaDataType_t cuda_type(DType dtype) {
  if (dtype == DType::kFloat16) return CUDA_R_16F;
  if (dtype == DType::kBFloat16) return CUDA_R_16BF;
  return dtype == DType::kFloat64 ? CUDA_R_64F : CUDA_R_32F;
}

// Of a [batch, rows, columns] view.
bool is_row_major(const View& view) {
  return view.strides[2] == 1 && (view.strides[1] >= view.shape[2] || view.shape[1] == 1);
}

int32_t operation_on(const View& view) { return is_row_major(view) ? CUBLAS_OP_N : CUBLAS_OP_T; }

// The view as it lies in memory, with the contiguous dimension first.
MatrixLayout layout_of(const View& view) {
  const int inner = is_row_major(view) ? 2 : 1;
  const int outer = 3 - inner;
  cublasLtMatrixLayout_t handle = nullptr;
  check(cublasLtMatrixLayoutCreate(&handle, cuda_type(view.dtype), view.shape[inner],
                                   view.shape[outer],
                                   std::max(view.strides[outer], view.shape[inner])));
  MatrixLayout layout(handle);
  if (view.shape[0] > 1) {
    set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<int32_t>(view.shape[0]));
    set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        int64_t{view.strides[0]});
  }
  return layout;
}

// The bytes to which the first element of each of a view's matrices is aligned.
uint32_t alignment_of(const View& view) {
  const bool batched = view.shape.size() == 3 && view.shape[0] > 1;
  const int64_t elements = std::gcd(view.offset, batched ? view.strides[0] : 0);
  return static_cast<uint32_t>(std::gcd(elements * size_of(view.dtype), kBufferAlignment));
}

class CublasMatMul final : public Kernel {
 public:
  CublasMatMul(Gpu& gpu, cublasLtHandle_t handle, const Call& call)
      : gpu_(gpu),
        handle_(handle),
        is_double_(call.outputs[0].dtype == DType::kFloat64),
        has_bias_(call.inputs.size() == 3),
        accumulates_(has_flag(call, "accumulate")),
        a_(layout_of(call.inputs[0])),
        b_(layout_of(call.inputs[1])),
        c_(layout_of(call.outputs[0])),
        key_(fmt::format("cuBLASLt {}: {}", cublasLtGetVersion(), describe(call))) {
    describe_matmul(call);
    find_algorithms(call);
  }

  void launch(const Operands& operands) override { check(multiply(operands, 0)); }

  void tune(const Operands& operands) override {
    if (algorithms_.size() == 1) return;
    const size_t best =
        fastest_variant(gpu_.name() + key_, algorithms_.size(), [&](size_t variant) {
          bool works = true;
          const double taken = gpu_.time(
              [&] { works = works && multiply(operands, variant) == CUBLAS_STATUS_SUCCESS; });
          return works ? std::optional(taken) : std::nullopt;
        });
    algorithms_ = {algorithms_[best]};
  }

 private:
  cublasStatus_t multiply(const Operands& operands, size_t variant) {
    if (has_bias_) set_bias(operands.inputs[2]);
    return cublasLtMatmul(
        handle_, descriptor_.get(), scalar(1), operands.inputs[1], b_.get(), operands.inputs[0],
        a_.get(), scalar(accumulates_ ? 1 : 0), operands.outputs[0], c_.get(), operands.outputs[0],
        c_.get(), &algorithms_[variant].algo, gpu_.scratch(), kWorkspaceBytes, gpu_.stream());
  }

  // 0 or 1, in the matmul's scale type.
  const void* scalar(int value) const {
    static constexpr std::array<float, 2> kFloats = {0, 1};
    static constexpr std::array<double, 2> kDoubles = {0, 1};
    return is_double_ ? static_cast<const void*>(&kDoubles[value]) : &kFloats[value];
  }

  void set_bias(const void* bias) {
    set(cublasLtMatmulDescSetAttribute, descriptor_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }

  void describe_matmul(const Call& call) {
    // CUBLAS_COMPUTE_32F never rounds float32 operands to TF32.
    const cublasComputeType_t single =
        has_flag(call, "tf32") ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t descriptor = nullptr;
    check(cublasLtMatmulDescCreate(&descriptor, is_double_ ? CUBLAS_COMPUTE_64F : single,
                                   is_double_ ? CUDA_R_64F : CUDA_R_32F));
    descriptor_.reset(descriptor);
    const auto setter = cublasLtMatmulDescSetAttribute;
    set(setter, descriptor_, CUBLASLT_MATMUL_DESC_TRANSA, operation_on(call.inputs[1]));
    set(setter, descriptor_, CUBLASLT_MATMUL_DESC_TRANSB, operation_on(call.inputs[0]));
    if (!has_bias_) return;
    set(setter, descriptor_, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
    // The heuristic reads the bias's alignment from this pointer, and nothing through it.
    set_bias(gpu_.scratch() + alignment_of(call.inputs[2]));
  }

  void find_algorithms(const Call& call) {
    cublasLtMatmulPreference_t handle = nullptr;
    check(cublasLtMatmulPreferenceCreate(&handle));
    const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> wishes(handle);
    const auto setter = cublasLtMatmulPreferenceSetAttribute;
    set(setter, wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    // The other schemes would round a split sum's parts to 16 bits.
    set(setter, wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    set(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(call.inputs[1]));
    set(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(call.inputs[0]));
    set(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(call.outputs[0]));
    set(setter, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(call.outputs[0]));
    const int wanted = has_flag(call, "deterministic") ? 1 : kAlgorithmsToTime;
    algorithms_.resize(wanted);
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_, descriptor_.get(), b_.get(), a_.get(), c_.get(),
                                       c_.get(), handle, wanted, algorithms_.data(), &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) throw Unsupported("cuBLASLt does not support it");
    check(status);
    algorithms_.resize(found);
    std::erase_if(algorithms_, [](const auto& one) { return one.state != CUBLAS_STATUS_SUCCESS; });
    if (algorithms_.empty()) throw Unsupported("cuBLASLt has no algorithm for it");
  }

  Gpu& gpu_;
  cublasLtHandle_t handle_;
  bool is_double_;
  bool has_bias_;
  bool accumulates_;
  MatrixLayout a_;
  MatrixLayout b_;
  MatrixLayout c_;
  std::string key_;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> descriptor_;
  std::vector<cublasLtMatmulHeuristicResult_t> algorithms_;  // The first is in use.
};

class Cublas final : public VendorLibrary {
 public:
  explicit Cublas(Gpu& gpu) : gpu_(gpu) {
    gpu.reserve_scratch(kWorkspaceBytes);
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle));
    handle_.reset(handle);
  }

  std::shared_ptr<Kernel> prepare(const Call& call) override {
    return std::make_shared<CublasMatMul>(gpu_, handle_.get(), call);
  }

 private:
  Gpu& gpu_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
};

std::unique_ptr<VendorLibrary> open_cublas(Gpu& gpu) { return std::make_unique<Cublas>(gpu); }

}  // namespace

VendorEntry vendor_matmul() { return {CallKind::kMatMul, open_cublas}; }

}  // namespace shardwright::internal
