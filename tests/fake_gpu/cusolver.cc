// A stand-in for cuSOLVER's dense factorisations, which have LAPACK's meaning and run as LAPACK.
#include <cusolverDn.h>
#include <fmt/format.h>

#include <algorithm>

#include "tests/fake_gpu/cudart.h"
#include "tests/fake_gpu/handles.h"
#include "tests/fake_gpu/numbers.h"

struct cusolverDnContext {
  int device = 0;
  cudaStream_t stream = nullptr;
};

namespace fake_gpu {
namespace {

auto& handles = Handles<cusolverDnContext>::make("a cuSOLVER handle");

// In elements.
int workspace_for(int rows) { return 32 * rows + 1; }

template <typename T>
T* on_device(const T* address, int64_t count, const char* what) {
  return reinterpret_cast<T*>(device_bytes(address, count * sizeof(T), what));
}

template <typename T>
T* matrix_on_device(const T* address, int rows, int columns, int leading) {
  return on_device(address, int64_t{columns - 1} * leading + rows, "cuSOLVER's matrix");
}

template <typename T>
void use_workspace(T* workspace, int count) {
  fill_with_junk(device_bytes(workspace, count * sizeof(T), "cuSOLVER's workspace"),
                 count * sizeof(T));
}

// Fortran takes everything by address.
template <typename T, typename... Pointers>
void call_lapack(const std::string& routine, Pointers... pointers) {
  const std::string name = (std::is_same_v<T, float> ? "s" : "d") + routine + "_";
  reinterpret_cast<void (*)(Pointers...)>(blas_symbol(name.c_str()))(pointers...);
}

cusolverStatus_t check(cusolverDnHandle_t handle, int rows, int columns, int leading) {
  if (handles.at(handle)->device != current_device())
    return refuse(CUSOLVER_STATUS_NOT_INITIALIZED, "cuSOLVER: the handle's GPU is not current");
  if (rows >= 0 && columns >= 0 && leading >= std::max(rows, 1)) return CUSOLVER_STATUS_SUCCESS;
  return refuse(CUSOLVER_STATUS_INVALID_VALUE,
                fmt::format("cuSOLVER: [{}, {}] by {} is no matrix", rows, columns, leading));
}

cusolverStatus_t queue(cusolverDnHandle_t handle, const char* name, std::function<void()> work) {
  return enqueue(handle->stream, name, std::move(work)) == cudaSuccess
             ? CUSOLVER_STATUS_SUCCESS
             : CUSOLVER_STATUS_EXECUTION_FAILED;
}

cusolverStatus_t buffer_size(cusolverDnHandle_t handle, int m, int n, int lda, int* count) {
  *count = workspace_for(m);
  return check(handle, m, n, lda);
}

template <typename T>
cusolverStatus_t potrf(cusolverDnHandle_t handle, cublasFillMode_t fill, int n, T* a, int lda,
                       T* workspace, int count, int* info) {
  FAKE_GPU_TRY(check(handle, n, n, lda));
  if (count < workspace_for(n))
    return refuse(CUSOLVER_STATUS_INVALID_VALUE, "cuSOLVER: the workspace is too small");
  return queue(handle, "potrf", [=] {
    use_workspace(workspace, count);
    call_lapack<T>("potrf", fill == CUBLAS_FILL_MODE_LOWER ? "L" : "U", &n,
                   matrix_on_device(a, n, n, lda), &lda, on_device(info, 1, "cuSOLVER's status"));
  });
}

template <typename T>
cusolverStatus_t getrf(cusolverDnHandle_t handle, int m, int n, T* a, int lda, T* workspace,
                       int* pivots, int* info) {
  FAKE_GPU_TRY(check(handle, m, n, lda));
  return queue(handle, "getrf", [=] {
    use_workspace(workspace, workspace_for(m));
    call_lapack<T>("getrf", &m, &n, matrix_on_device(a, m, n, lda), &lda,
                   on_device(pivots, std::min(m, n), "cuSOLVER's pivots"),
                   on_device(info, 1, "cuSOLVER's status"));
  });
}

template <typename T>
cusolverStatus_t getrs(cusolverDnHandle_t handle, cublasOperation_t operation, int n, int columns,
                       const T* a, int lda, const int* pivots, T* b, int ldb, int* info) {
  FAKE_GPU_TRY(check(handle, n, n, lda));
  FAKE_GPU_TRY(check(handle, n, columns, ldb));
  return queue(handle, "getrs", [=] {
    call_lapack<T>("getrs", operation == CUBLAS_OP_N ? "N" : "T", &n, &columns,
                   matrix_on_device(a, n, n, lda), &lda, on_device(pivots, n, "cuSOLVER's pivots"),
                   matrix_on_device(b, n, columns, ldb), &ldb,
                   on_device(info, 1, "cuSOLVER's status"));
  });
}

}  // namespace
}  // namespace fake_gpu

using namespace fake_gpu;

cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t* handle) {
  if (need_current_device("cusolverDnCreate") != cudaSuccess ||
      need_no_capture("cusolverDnCreate") != cudaSuccess) {
    return CUSOLVER_STATUS_NOT_INITIALIZED;
  }
  *handle = handles.add({current_device()});
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnDestroy(cusolverDnHandle_t handle) {
  handles.remove(handle);
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t handle, cudaStream_t stream) {
  handles.at(handle)->stream = stream;
  return CUSOLVER_STATUS_SUCCESS;
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type.
#define DEFINE_ROUTINES(P, T)                                                                    \
  cusolverStatus_t cusolverDn##P##potrf_bufferSize(cusolverDnHandle_t handle, cublasFillMode_t,  \
                                                   int n, T*, int lda, int* count) {             \
    return buffer_size(handle, n, n, lda, count);                                                \
  }                                                                                              \
  cusolverStatus_t cusolverDn##P##getrf_bufferSize(cusolverDnHandle_t handle, int m, int n, T*,  \
                                                   int lda, int* count) {                        \
    return buffer_size(handle, m, n, lda, count);                                                \
  }                                                                                              \
  cusolverStatus_t cusolverDn##P##potrf(cusolverDnHandle_t handle, cublasFillMode_t fill, int n, \
                                        T* a, int lda, T* workspace, int count, int* info) {     \
    return potrf(handle, fill, n, a, lda, workspace, count, info);                               \
  }                                                                                              \
  cusolverStatus_t cusolverDn##P##getrf(cusolverDnHandle_t handle, int m, int n, T* a, int lda,  \
                                        T* workspace, int* pivots, int* info) {                  \
    return getrf(handle, m, n, a, lda, workspace, pivots, info);                                 \
  }                                                                                              \
  cusolverStatus_t cusolverDn##P##getrs(cusolverDnHandle_t handle, cublasOperation_t operation,  \
                                        int n, int columns, const T* a, int lda,                 \
                                        const int* pivots, T* b, int ldb, int* info) {           \
    return getrs(handle, operation, n, columns, a, lda, pivots, b, ldb, info);                   \
  }
// NOLINTEND(bugprone-macro-parentheses)

DEFINE_ROUTINES(S, float)
DEFINE_ROUTINES(D, double)
