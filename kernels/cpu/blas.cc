#include "kernels/cpu/blas.h"

#include <cblas.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <limits>
#include <mutex>
#include <string_view>
#include <type_traits>

#include "core/base/error.h"
#include "kernels/cpu/gemm.h"

// Only a build of OpenBLAS that holds kernels for several processors has these.
extern "C" [[gnu::weak]] void gotoblas_dynamic_quit();
extern "C" [[gnu::weak]] void gotoblas_dynamic_init();

namespace shardwright::internal {
namespace {

#ifdef __x86_64__
// OpenBLAS picks its kernels by the processor's model, and takes one that is newer than itself for
// an older one, which makes a matmul two to four times as slow. Its kernels for Zen clear a
// result one number at a time. In both cases it is made to pick again, before any thread starts.
[[gnu::constructor]] void pick_kernels_by_instruction_set() {
  constexpr const char* kChoice = "OPENBLAS_CORETYPE";
  const std::string_view picked = openblas_get_corename();
  __builtin_cpu_init();
  const bool has_avx512 = __builtin_cpu_supports("avx512vl");
  const bool is_slow = picked == "Prescott" || picked == "Barcelona" || picked == "Zen" ||
                       (picked == "Haswell" && has_avx512);
  if (!is_slow || !__builtin_cpu_supports("avx2") || std::getenv(kChoice) != nullptr ||
      gotoblas_dynamic_init == nullptr) {
    return;
  }
  setenv(kChoice, has_avx512 ? "SkylakeX" : "Haswell", 0);
  gotoblas_dynamic_quit();
  gotoblas_dynamic_init();
  unsetenv(kChoice);
}
#endif

blasint narrow(int64_t size) {
  if (size > std::numeric_limits<blasint>::max()) {
    throw Error(fmt::format("a matrix dimension of {} is more than BLAS can index", size));
  }
  return static_cast<blasint>(size);
}

struct BlasLayout {
  CBLAS_TRANSPOSE transpose;
  blasint leading;
};

template <typename T>
BlasLayout layout_of(const Matrix<T>& matrix, int64_t columns) {
  if (matrix.column_stride == 1 && matrix.row_stride >= columns) {
    return {CblasNoTrans, narrow(matrix.row_stride)};
  }
  return {CblasTrans, narrow(matrix.column_stride)};
}

template <typename T>
constexpr auto gemm_for() {
  if constexpr (std::is_same_v<T, float>) {
    return cblas_sgemm;
  } else {
    return cblas_dgemm;
  }
}

// With narrower vectors than AVX-512's the two are level. A matrix that is thinner than a vector
// would be packed one number at a time.
template <typename T>
bool beats_openblas(const simd::Kernels<T>& kernels, MatmulSize size) {
  return kernels.lanes * sizeof(T) == simd::kWidestVector &&
         std::min({size.m, size.n, size.k}) >= kernels.lanes;
}

}  // namespace

// OpenBLAS's OpenMP build asks each calling thread how many threads it may use.
void keep_blas_on_this_thread() {
  thread_local bool done = false;
  if (done) return;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  openblas_set_num_threads(1);
  done = true;
}

template <typename T>
void multiply(MatmulSize size, Matrix<T> a, Matrix<T> b, Matrix<T> c, bool accumulate, T* bias) {
  const simd::Kernels<T>& kernels = simd::instruction_sets().front()->of<T>();
  const bool is_ours = beats_openblas(kernels, size);
  // Our micro-kernel adds either the bias or c. For BLAS, starting from the bias takes the place of
  // the pass in which it would clear c.
  if (bias != nullptr && (accumulate || !is_ours)) {
    for (int64_t i = 0; i < size.m; ++i) {
      if (accumulate) {
        std::transform(bias, bias + size.n, c.row(i), c.row(i), std::plus<>());
      } else {
        std::copy_n(bias, size.n, c.row(i));
      }
    }
    accumulate = true;
  }
  if (is_ours) return gemm(kernels, size, a, b, accumulate ? c : Matrix<T>{bias, 0}, c);

  keep_blas_on_this_thread();
  const BlasLayout left = layout_of(a, size.k);
  const BlasLayout right = layout_of(b, size.n);
  // OpenBLAS packs a panel of all the rows, in a buffer that the worker's reserve must cover.
  constexpr int64_t kMostRows = 2048;
  for (int64_t row = 0; row < size.m; row += kMostRows) {
    gemm_for<T>()(CblasRowMajor, left.transpose, right.transpose,
                  narrow(std::min(size.m - row, kMostRows)), narrow(size.n), narrow(size.k), 1,
                  a.data + row * a.row_stride, left.leading, b.data, right.leading,
                  accumulate ? 1 : 0, c.data + row * c.row_stride, narrow(c.row_stride));
  }
}

template void multiply(MatmulSize, Matrix<float>, Matrix<float>, Matrix<float>, bool, float*);
template void multiply(MatmulSize, Matrix<double>, Matrix<double>, Matrix<double>, bool, double*);

}  // namespace shardwright::internal
