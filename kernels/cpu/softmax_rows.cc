#include "kernels/cpu/softmax_rows.h"

#include <cmath>
#include <limits>

#include "kernels/cpu/vector_code.h"

// glibc has a vector expf, but declares it only under -ffast-math, which would lose NaNs.
#if defined(__x86_64__) && !defined(__clang__)
extern "C" [[gnu::simd("notinbranch")]] float expf(float) noexcept;
#endif

namespace shardwright::internal {
namespace {

// exp(x), but 0 far below the rounding of a sum that holds a 1. Both the vector exp and the
// matmuls that follow are many times slower near the subnormal numbers.
template <typename T>
[[gnu::always_inline]] inline T weight_of(T x) {
  constexpr T kNegligible = -2 * std::numeric_limits<T>::digits;
  const T weight = std::exp(x < kNegligible ? kNegligible : x);
  return x < kNegligible ? 0 : weight;
}

template <typename T>
[[gnu::always_inline]] inline T softmax(T* scores, size_t size) {
  T largest = -std::numeric_limits<T>::infinity();
#pragma omp simd reduction(max : largest)
  for (size_t j = 0; j < size; ++j) largest = scores[j] > largest ? scores[j] : largest;
  T sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t j = 0; j < size; ++j) {
    scores[j] = weight_of(scores[j] - largest);
    sum += scores[j];
  }
  const T inverse = 1 / sum;
#pragma omp simd
  for (size_t j = 0; j < size; ++j) scores[j] *= inverse;
  return largest + std::log(sum);
}

template <typename T>
[[gnu::always_inline]] inline void softmax_gradient(T* scores, size_t size, T log_sum_exp,
                                                    T* gradient) {
  T mean = 0;
#pragma omp simd reduction(+ : mean)
  for (size_t j = 0; j < size; ++j) {
    scores[j] = weight_of(scores[j] - log_sum_exp);
    mean += scores[j] * gradient[j];
  }
#pragma omp simd
  for (size_t j = 0; j < size; ++j) gradient[j] = scores[j] * (gradient[j] - mean);
}

}  // namespace

SHARDWRIGHT_FOR_EACH_CPU float softmax_row(std::span<float> scores) {
  return softmax(scores.data(), scores.size());
}

double softmax_row(std::span<double> scores) { return softmax(scores.data(), scores.size()); }

SHARDWRIGHT_FOR_EACH_CPU void softmax_row_gradient(std::span<float> scores, float log_sum_exp,
                                                   float* gradient) {
  softmax_gradient(scores.data(), scores.size(), log_sum_exp, gradient);
}

void softmax_row_gradient(std::span<double> scores, double log_sum_exp, double* gradient) {
  softmax_gradient(scores.data(), scores.size(), log_sum_exp, gradient);
}

}  // namespace shardwright::internal
