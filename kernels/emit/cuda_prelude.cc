#include "kernels/emit/cuda_prelude.h"

#include "kernels/emit/c_text.h"

namespace shardwright::internal::codegen {
namespace {

constexpr const char* kCudaPrelude = R"(
#define SW_FUNCTION static __device__ __forceinline__
#define SW_LIBRARY(name) \
  SW_FUNCTION double sw_##name(double x) { return name(x); } \
  SW_FUNCTION float sw_##name##f(float x) { return name##f(x); }
SW_FUNCTION double sw_exp(double x) { return exp(x); }
SW_LIBRARY(fabs) SW_LIBRARY(log) SW_LIBRARY(sqrt)
SW_LIBRARY(tanh) SW_LIBRARY(erf) SW_LIBRARY(sin) SW_LIBRARY(cos)
SW_LIBRARY(tan) SW_LIBRARY(atan) SW_LIBRARY(log1p) SW_LIBRARY(expm1)
SW_LIBRARY(floor) SW_LIBRARY(ceil) SW_LIBRARY(rint) SW_LIBRARY(trunc)
#define SW_LIBRARY2(name) \
  SW_FUNCTION double sw_##name(double x, double y) { return name(x, y); } \
  SW_FUNCTION float sw_##name##f(float x, float y) { return name##f(x, y); }
SW_LIBRARY2(pow) SW_LIBRARY2(atan2) SW_LIBRARY2(fmod) SW_LIBRARY2(copysign)
#define float_bits __float_as_uint
#define bits_float __uint_as_float
#if __CUDA_ARCH__ >= 800
#define SW_HAS_CONVERSIONS
SW_FUNCTION unsigned short to_bfloat16(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
SW_FUNCTION unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
SW_FUNCTION float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
/* Converting a pair is four times as fast as converting one, and leaves x where a float has it. */
SW_FUNCTION float through_bfloat16(float x) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0f));
  return bits_float(bits);
}
SW_FUNCTION float larger(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
SW_FUNCTION float smaller(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
SW_FUNCTION void prefetch(const void* memory) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(memory)));
}
#else
#define through_bfloat16(x) from_bfloat16(to_bfloat16(x))
SW_FUNCTION float larger(float x, float y) { return (x > y) | (x != x) ? x : y; }
SW_FUNCTION float smaller(float x, float y) { return (x < y) | (x != x) ? x : y; }
SW_FUNCTION void prefetch(const void*) {}
#endif
template <typename T, int Width>
struct alignas(sizeof(T) * Width) Pack { T lanes[Width]; };
template <int Width, typename T, int Count>
SW_FUNCTION void fetch(T (&lanes)[Count], const T* memory) {
#pragma unroll
  for (int first = 0; first < Count; first += Width) {
    const Pack<T, Width> pack = *(const Pack<T, Width>*)(memory + first);
#pragma unroll
    for (int k = 0; k < Width; ++k) lanes[first + k] = pack.lanes[k];
  }
}
/* Through whole words, either half of which then widens in one instruction. */
template <int Width, int Count>
SW_FUNCTION void fetch(unsigned short (&lanes)[Count], const unsigned short* memory) {
  if constexpr (Width == 1) {
    fetch<Width, unsigned short, Count>(lanes, memory);
  } else {
    unsigned words[Count / 2];
    fetch<Width / 2>(words, (const unsigned*)memory);
#pragma unroll
    for (int k = 0; k < Count; ++k) lanes[k] = words[k / 2] >> k % 2 * 16;
  }
}
template <int Width, typename T, int Count>
SW_FUNCTION void flush(const T (&lanes)[Count], T* memory) {
#pragma unroll
  for (int first = 0; first < Count; first += Width) {
    Pack<T, Width> pack;
#pragma unroll
    for (int k = 0; k < Width; ++k) pack.lanes[k] = lanes[first + k];
    *(Pack<T, Width>*)(memory + first) = pack;
  }
}
)";

constexpr const char* kExactMath = R"(
SW_FUNCTION float sw_expf(float x) { return expf(x); }
SW_FUNCTION float reciprocal(float x) { return 1 / x; }
)";

// The exact forms take about ten instructions each, which is more than a bfloat16 element's four
// bytes of traffic leave time for.
constexpr const char* kQuickMath = R"(
SW_FUNCTION float sw_expf(float x) {
  x *= 0x1.715476p+0f;
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return x < -126 ? 0 : powf(2, x);
#endif
}
SW_FUNCTION float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}
)";

// Fills `lanes` with the random words of the elements from `first` on, which is a multiple of
// Width. If it is not one of 4, the words are moved down, since registers cannot be indexed by a
// variable.
constexpr const char* kCudaDraw = R"(
template <int Width, int Count>
SW_FUNCTION void draw(unsigned (&lanes)[Count], long long key, long long step,
                      unsigned long long first) {
  constexpr int calls = (Count + 3) / 4;
  const int skipped = first & 3 & -Width;
  unsigned words[4 * calls + 4] = {};
#pragma unroll
  for (int k = 0; k < calls; ++k) philox(words + 4 * k, key, step, (first >> 2) + k);
  if (skipped + Count > 4 * calls) philox(words + 4 * calls, key, step, (first >> 2) + calls);
#pragma unroll
  for (int k = 0; k <= Count; ++k) words[k] = skipped & 2 ? words[k + 2] : words[k];
#pragma unroll
  for (int k = 0; k < Count; ++k) lanes[k] = skipped & 1 ? words[k + 1] : words[k];
}
)";

}  // namespace

std::string cuda_prelude(bool quick_math) {
  return std::string(kCudaPrelude) + (quick_math ? kQuickMath : kExactMath) + kCommonPrelude +
         kCudaDraw;
}

}  // namespace shardwright::internal::codegen
