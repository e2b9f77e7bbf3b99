// The loops, compiled for AVX-512.
#include "kernels/cpu/simd/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512vl,avx2,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512vl,avx2,fma")
#endif

#include "kernels/cpu/simd/table.h"

namespace shardwright::internal::simd {
namespace {

struct Avx512 {
  static constexpr int kBytes = 64;
  static constexpr int kRegisters = 32;
  using Words [[gnu::vector_size(kBytes)]] = uint64_t;

  static Words multiply_low_halves(Words a, Words b) {
    return reinterpret_cast<Words>(
        _mm512_maskz_mul_epu32(0xff, reinterpret_cast<__m512i>(a), reinterpret_cast<__m512i>(b)));
  }
};

}  // namespace

constinit const InstructionSet kAvx512 = {"AVX-512", kKernelsOf<Avx512, float>,
                                          kKernelsOf<Avx512, double>};

}  // namespace shardwright::internal::simd

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
