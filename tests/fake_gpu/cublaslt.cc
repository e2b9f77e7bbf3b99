// A stand-in for cuBLASLt's handle, heuristic and matmul. The descriptors are the real library's,
// which need no driver, and are read back from it. The rules are those of cublasLt.h and of the
// table of types in the manual's section on cublasLtMatmul.
#include <cublasLt.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "tests/fake_gpu/cudart.h"
#include "tests/fake_gpu/handles.h"
#include "tests/fake_gpu/numbers.h"
#include "tests/fake_gpu/tf32.h"

#define REAL(function) \
  reinterpret_cast<decltype(&(function))>(fake_gpu::real_symbol(CUBLASLT_SONAME, #function))

struct cublasLtContext {
  int device = 0;
};

namespace fake_gpu {
namespace {

constexpr size_t kWorkspaceAlignment = 256;
// What each of the algorithms that the heuristic offers needs, and overwrites.
constexpr std::array<size_t, 3> kWorkspaceBytes = {16 << 10, 0, 64 << 10};

auto& handles = Handles<cublasLtContext>::make("a cuBLASLt handle");

template <typename Value, typename Descriptor, typename Attribute>
Value get(cublasStatus_t (*getter)(Descriptor, Attribute, void*, size_t, size_t*),
          Descriptor descriptor, Attribute attribute) {
  Value value{};
  size_t written = 0;
  if (getter(descriptor, attribute, &value, sizeof(value), &written) != CUBLAS_STATUS_SUCCESS)
    undefined_behaviour(fmt::format("cuBLASLt's attribute {} cannot be read", int{attribute}));
  return value;
}

// A batch of column-major matrices.
struct Matrices {
  explicit Matrices(cublasLtMatrixLayout_t layout) {
    static const auto getter = REAL(cublasLtMatrixLayoutGetAttribute);
    type = get<cudaDataType_t>(getter, layout, CUBLASLT_MATRIX_LAYOUT_TYPE);
    order = get<int32_t>(getter, layout, CUBLASLT_MATRIX_LAYOUT_ORDER);
    rows = get<int64_t>(getter, layout, CUBLASLT_MATRIX_LAYOUT_ROWS);
    columns = get<int64_t>(getter, layout, CUBLASLT_MATRIX_LAYOUT_COLS);
    leading = get<int64_t>(getter, layout, CUBLASLT_MATRIX_LAYOUT_LD);
    batch = get<int32_t>(getter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
    stride = get<int64_t>(getter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
  }

  FloatType element() const {
    if (type == CUDA_R_16F) return FloatType::kFloat16;
    if (type == CUDA_R_16BF) return FloatType::kBFloat16;
    return type == CUDA_R_32F ? FloatType::kFloat32 : FloatType::kFloat64;
  }

  size_t bytes() const {
    return ((batch - 1) * stride + (columns - 1) * leading + rows) * size_of(element());
  }

  std::string text() const {
    return fmt::format("{} x [{}, {}] of type {}, by {} and {}", batch, rows, columns, int{type},
                       leading, stride);
  }

  // One matrix, with no gaps between its columns.
  template <typename T>
  std::vector<T> packed(const std::byte* from, int64_t index) const {
    const FloatType stored = element();
    std::vector<T> values(rows * columns);
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = 0; i < rows; ++i)
        values[j * rows + i] = static_cast<T>(load(stored, from, index * stride + j * leading + i));
    }
    return values;
  }

  cudaDataType_t type;
  int32_t order;
  int64_t rows, columns, leading, batch, stride;
};

// D = alpha op(A) op(B) + beta C + bias, as the descriptors stood when it was asked for.
struct Problem {
  Problem(cublasLtMatmulDesc_t operation, const std::array<cublasLtMatrixLayout_t, 4>& layouts)
      : a(layouts[0]), b(layouts[1]), c(layouts[2]), d(layouts[3]) {
    static const auto getter = REAL(cublasLtMatmulDescGetAttribute);
    compute = get<int32_t>(getter, operation, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
    scale = get<int32_t>(getter, operation, CUBLASLT_MATMUL_DESC_SCALE_TYPE);
    pointer_mode = get<int32_t>(getter, operation, CUBLASLT_MATMUL_DESC_POINTER_MODE);
    transposed_a = get<int32_t>(getter, operation, CUBLASLT_MATMUL_DESC_TRANSA) != CUBLAS_OP_N;
    transposed_b = get<int32_t>(getter, operation, CUBLASLT_MATMUL_DESC_TRANSB) != CUBLAS_OP_N;
    transposed_c = get<int32_t>(getter, operation, CUBLASLT_MATMUL_DESC_TRANSC) != CUBLAS_OP_N;
    epilogue = get<uint32_t>(getter, operation, CUBLASLT_MATMUL_DESC_EPILOGUE);
    bias = get<const void*>(getter, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
    bias_type = get<int32_t>(getter, operation, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
    bias_stride = get<int64_t>(getter, operation, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE);
  }

  bool has_bias() const { return epilogue == CUBLASLT_EPILOGUE_BIAS; }
  int64_t depth() const { return transposed_a ? a.rows : a.columns; }

  std::string text() const {
    return fmt::format("A{} {}; B{} {}; D {}; epilogue {}", transposed_a ? "'" : "", a.text(),
                       transposed_b ? "'" : "", b.text(), d.text(), epilogue);
  }

  Matrices a, b, c, d;
  int32_t compute, scale, pointer_mode, bias_type;
  bool transposed_a, transposed_b, transposed_c;
  uint32_t epilogue;
  const void* bias;
  int64_t bias_stride;
};

bool has_supported_types(const Problem& p) {
  if (p.a.type != p.b.type || p.c.type != p.d.type) return false;
  if (p.has_bias() && p.bias_type != -1 && p.bias_type != p.d.type) return false;
  if (p.compute == CUBLAS_COMPUTE_64F)
    return p.scale == CUDA_R_64F && p.a.type == CUDA_R_64F && p.d.type == CUDA_R_64F;
  if (p.compute == CUBLAS_COMPUTE_32F_FAST_TF32)
    return p.scale == CUDA_R_32F && p.a.type == CUDA_R_32F && p.d.type == CUDA_R_32F;
  const bool is_narrow = p.a.type == CUDA_R_16F || p.a.type == CUDA_R_16BF;
  return p.compute == CUBLAS_COMPUTE_32F && p.scale == CUDA_R_32F &&
         (is_narrow || p.a.type == CUDA_R_32F) && (p.d.type == p.a.type || p.d.type == CUDA_R_32F);
}

cublasStatus_t check(cublasLtHandle_t handle, const Problem& p) {
  const auto invalid = [&](const char* why) {
    return refuse(CUBLAS_STATUS_INVALID_VALUE, fmt::format("cuBLASLt: {}: {}", why, p.text()));
  };
  if (handles.at(handle)->device != current_device()) return invalid("its GPU is not current");
  for (const Matrices* each : {&p.a, &p.b, &p.c, &p.d}) {
    if (each->order != CUBLASLT_ORDER_COL) return invalid("only column order is imitated");
    if (std::min(each->rows, each->columns) < 1 || std::max(each->rows, each->columns) > INT32_MAX)
      return invalid("a size is out of range");
    if (each->leading < each->rows) return invalid("a leading dimension is less than its rows");
    if (each->batch != p.d.batch || each->stride < 0) return invalid("the batches differ");
  }
  const int64_t m = p.transposed_a ? p.a.columns : p.a.rows;
  const int64_t n = p.transposed_b ? p.b.rows : p.b.columns;
  const int64_t k = p.transposed_b ? p.b.columns : p.b.rows;
  if (k != p.depth() || m != p.d.rows || n != p.d.columns || m != p.c.rows || n != p.c.columns)
    return invalid("the sizes do not match");
  if (p.d.batch > 1 && p.d.stride < p.d.rows) return invalid("the results overlap");
  if (p.transposed_c || p.pointer_mode != CUBLASLT_POINTER_MODE_HOST || !has_supported_types(p) ||
      (p.epilogue != CUBLASLT_EPILOGUE_DEFAULT && !p.has_bias())) {
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED,
                  "cuBLASLt: these types or options are not supported: " + p.text());
  }
  return CUBLAS_STATUS_SUCCESS;
}

// What the heuristic puts in a cublasLtMatmulAlgo_t. An algorithm relies on all the alignment that
// it was promised.
struct Algorithm {
  size_t problem_hash = 0;
  size_t number = 0;
  std::array<uint32_t, 5> alignments{};  // Of A, B, C, D and the bias.
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

size_t hash_of(const Problem& p) { return std::hash<std::string>()(p.text()); }

uint32_t alignment_of(const void* address) {
  return std::gcd(reinterpret_cast<uintptr_t>(address), uintptr_t{256});
}

struct Arguments {
  double alpha, beta;
  const void *a, *b, *c;
  void* d;
};

cublasStatus_t check_pointers(const Problem& p, const Algorithm& algorithm, const Arguments& with) {
  const std::array<const void*, 5> pointers = {with.a, with.b, with.c, with.d, p.bias};
  const std::array matrices = {&p.a, &p.b, &p.c, &p.d, &p.d};
  for (size_t i = 0; i < (p.has_bias() ? 5 : 4); ++i) {
    if (pointers[i] == nullptr && (i != 2 || with.beta != 0))
      return refuse(CUBLAS_STATUS_INVALID_VALUE, "cuBLASLt: an operand is null");
    if (alignment_of(pointers[i]) <
        std::max<size_t>(algorithm.alignments[i], size_of(matrices[i]->element())))
      undefined_behaviour(fmt::format("cuBLASLt: operand {} is less aligned than promised", i));
  }
  if (with.c == with.d && p.c.text() != p.d.text())
    return refuse(CUBLAS_STATUS_INVALID_VALUE, "cuBLASLt: C is D, and their layouts differ");
  if (with.d == with.a || with.d == with.b) undefined_behaviour("cuBLASLt: D is also A or B");
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
void compute(const Problem& p, const Arguments& with) {
  const FloatType type = p.d.element();
  const std::byte* a = device_bytes(with.a, p.a.bytes(), "cuBLASLt's A");
  const std::byte* b = device_bytes(with.b, p.b.bytes(), "cuBLASLt's B");
  const std::byte* c = with.beta == 0 ? nullptr : device_bytes(with.c, p.c.bytes(), "cuBLASLt's C");
  std::byte* d = device_bytes(with.d, p.d.bytes(), "cuBLASLt's D");
  const size_t bias_bytes = ((p.d.batch - 1) * p.bias_stride + p.d.rows) * size_of(type);
  const std::byte* bias =
      p.has_bias() ? device_bytes(p.bias, bias_bytes, "cuBLASLt's bias") : nullptr;
  std::vector<T> product(p.d.rows * p.d.columns);
  for (int64_t index = 0; index < p.d.batch; ++index) {
    const auto operand = [&](const Matrices& matrices, const std::byte* from) {
      std::vector<T> values = matrices.packed<T>(from, index);
      if (p.compute == CUBLAS_COMPUTE_32F_FAST_TF32)
        std::ranges::transform(values, values.begin(), round_to_tf32);
      return values;
    };
    // `multiply` is row-major, so it sees every matrix transposed, and is asked for B' A'.
    multiply(p.d.columns, p.d.rows, p.depth(), operand(p.b, b).data(), p.transposed_b,
             operand(p.a, a).data(), p.transposed_a, product.data());
    for (int64_t j = 0; j < p.d.columns; ++j) {
      for (int64_t i = 0; i < p.d.rows; ++i) {
        double value = with.alpha * product[j * p.d.rows + i];
        if (c != nullptr)
          value += with.beta * load(type, c, index * p.c.stride + j * p.c.leading + i);
        if (bias != nullptr) value += load(type, bias, index * p.bias_stride + i);
        store(type, d, index * p.d.stride + j * p.d.leading + i, value);
      }
    }
  }
}

}  // namespace
}  // namespace fake_gpu

using namespace fake_gpu;

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  if (need_current_device("cublasLtCreate") != cudaSuccess ||
      need_no_capture("cublasLtCreate") != cudaSuccess) {
    return CUBLAS_STATUS_NOT_INITIALIZED;
  }
  *handle = handles.add({current_device()});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  wait_for_all();
  handles.remove(handle);
  return CUBLAS_STATUS_SUCCESS;
}

// Of the two ways in which the header lets it find nothing, "matmul" takes one and "epilogue" the
// other.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  static const auto getter = REAL(cublasLtMatmulPreferenceGetAttribute);
  const Problem problem(operation, {a, b, c, d});
  *found = 0;
  FAKE_GPU_TRY(check(handle, problem));
  if (wanted <= 0) return refuse(CUBLAS_STATUS_INVALID_VALUE, "cuBLASLt: no algorithm is wanted");
  if (is_told_to_refuse("matmul")) return CUBLAS_STATUS_SUCCESS;
  if (is_told_to_refuse("epilogue") && problem.has_bias()) return CUBLAS_STATUS_NOT_SUPPORTED;
  const auto promised = [&](cublasLtMatmulPreferenceAttributes_t which) {
    return get<uint32_t>(getter, preference, which);
  };
  Algorithm algorithm{
      hash_of(problem),
      0,
      {promised(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES),
       promised(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES),
       promised(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES),
       promised(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES), alignment_of(problem.bias)}};
  const auto room = get<uint64_t>(getter, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
  for (; algorithm.number < kWorkspaceBytes.size() && *found < wanted; ++algorithm.number) {
    if (kWorkspaceBytes[algorithm.number] > room) continue;
    cublasLtMatmulHeuristicResult_t& result = results[(*found)++];
    result = {.workspaceSize = kWorkspaceBytes[algorithm.number], .wavesCount = 1};
    std::memcpy(&result.algo, &algorithm, sizeof(algorithm));
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* chosen,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const Problem problem(operation, {a_layout, b_layout, c_layout, d_layout});
  FAKE_GPU_TRY(check(handle, problem));
  Algorithm algorithm;
  if (chosen != nullptr) std::memcpy(static_cast<void*>(&algorithm), chosen, sizeof(algorithm));
  if (algorithm.problem_hash != hash_of(problem))
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "cuBLASLt: the algorithm is for another problem");
  const size_t needed = kWorkspaceBytes[algorithm.number];
  if (workspace_bytes < needed || alignment_of(workspace) < kWorkspaceAlignment)
    return refuse(CUBLAS_STATUS_INVALID_VALUE, "cuBLASLt: the workspace is small or misaligned");
  const bool is_double = problem.scale == CUDA_R_64F;
  const auto scalar = [&](const void* at) {
    return is_double ? *static_cast<const double*>(at) : *static_cast<const float*>(at);
  };
  const Arguments arguments = {scalar(alpha), scalar(beta), a, b, c, d};
  FAKE_GPU_TRY(check_pointers(problem, algorithm, arguments));
  const auto run = [=] {
    if (workspace_bytes > 0)
      fill_with_junk(device_bytes(workspace, workspace_bytes, "cuBLASLt's workspace"), needed);
    is_double ? compute<double>(problem, arguments) : compute<float>(problem, arguments);
  };
  const std::string name = fmt::format("matmul {} of {}", algorithm.number, problem.text());
  return enqueue(stream, name, run) == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                                   : CUBLAS_STATUS_EXECUTION_FAILED;
}
