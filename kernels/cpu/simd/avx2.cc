// The loops, compiled for AVX2.
#include "kernels/cpu/simd/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#include "kernels/cpu/simd/table.h"

namespace shardwright::internal::simd {
namespace {

struct Avx2 {
  static constexpr int kBytes = 32;
  static constexpr int kRegisters = 16;
  using Words [[gnu::vector_size(kBytes)]] = uint64_t;

  static Words multiply_low_halves(Words a, Words b) {
    return reinterpret_cast<Words>(
        _mm256_mul_epu32(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b)));
  }
};

}  // namespace

constinit const InstructionSet kAvx2 = {"AVX2", kKernelsOf<Avx2, float>, kKernelsOf<Avx2, double>};

}  // namespace shardwright::internal::simd

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
