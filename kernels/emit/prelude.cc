// The definitions that generated C and CUDA both begin with.
#include "kernels/emit/c_text.h"

namespace shardwright::internal::codegen {

const char* const kCommonPrelude = R"(
SW_FUNCTION float from_bfloat16(unsigned short x) { return bits_float((unsigned)x << 16); }
#ifndef SW_HAS_CONVERSIONS
SW_FUNCTION unsigned short to_bfloat16(float x) {
  const unsigned bits = float_bits(x);
  return (x != x ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}
SW_FUNCTION float from_float16(unsigned short x) {
  const unsigned size = x & 0x7fffu;
  const unsigned normal = (size << 13) + (size >= 0x7c00u ? 224u << 23 : 112u << 23);
  const unsigned small = float_bits((float)(int)size * 0x1p-24f);
  return bits_float((size < 0x400u ? small : normal) | (x & 0x8000u) << 16);
}
/* Adding 0.5 rounds a subnormal to a multiple of 2^-24, and leaves the multiple in the low bits. */
SW_FUNCTION unsigned short to_float16(float x) {
  const unsigned size = float_bits(x) & 0x7fffffffu;
  const unsigned normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;
  const unsigned small = float_bits(bits_float(size) + 0.5f) - 0x3f000000u;
  const unsigned finite = size < 0x38800000u ? small : normal;
  const unsigned large = size > 0x7f800000u ? 0x7e00u : 0x7c00u;
  return (size < 0x47800000u ? finite : large) | (float_bits(x) >> 16 & 0x8000u);
}
#endif
/* Toward zero, with the last bit set if that lost anything. Rounding the result to fewer bits then
   equals rounding x once. */
SW_FUNCTION float round_to_odd(double x) {
  const double nearest = (float)x;
  return bits_float((float_bits((float)x) - (sw_fabs(nearest) > sw_fabs(x))) | (nearest != x));
}
#define SW_FLOOR_DIVISION(T, f) \
  SW_FUNCTION T sw_floor_mod##f(T a, T b) { \
    const T rest = sw_fmod##f(a, b); \
    return rest == 0 ? sw_copysign##f(rest, b) : (rest < 0) != (b < 0) ? rest + b : rest; \
  } \
  SW_FUNCTION T sw_floor_div##f(T a, T b) { \
    const T rest = sw_fmod##f(a, b); \
    const T whole = sw_rint##f((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0)); \
    return b == 0 ? a / b : whole == 0 ? sw_copysign##f(whole, a / b) : whole; \
  }
SW_FLOOR_DIVISION(double, ) SW_FLOOR_DIVISION(float, f)
/* The hardware traps on a division by 0, and on the least integer's by -1. */
SW_FUNCTION long long signed_mod(long long a, long long b) {
  const long long rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
SW_FUNCTION long long signed_div(long long a, long long b) {
  if (b == 0 || b == -1) return (unsigned long long)a * b;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
SW_FUNCTION unsigned long long unsigned_mod(unsigned long long a, unsigned long long b) {
  return b == 0 ? 0 : a % b;
}
SW_FUNCTION unsigned long long unsigned_div(unsigned long long a, unsigned long long b) {
  return b == 0 ? 0 : a / b;
}
SW_FUNCTION unsigned long long unsigned_pow(unsigned long long a, unsigned long long b) {
  unsigned long long result = 1;
  for (; b != 0; b >>= 1, a *= a) result *= b & 1 ? a : 1;
  return result;
}
SW_FUNCTION long long signed_pow(long long a, long long b) {
  return b < 0 && a != 1 && a != -1 ? 0 : unsigned_pow(a, b);
}
/* The four words of Philox4x32-10. */
SW_FUNCTION void philox(unsigned* words, unsigned long long key, unsigned long long step,
                        unsigned long long counter) {
  unsigned a = counter, b = counter >> 32, c = step, d = step >> 32, k0 = key, k1 = key >> 32;
#define SW_ROUND { \
    const unsigned long long p = 0xD2511F53ull * a, q = 0xCD9E8D57ull * c; \
    a = (unsigned)(q >> 32) ^ b ^ k0; b = q; c = (unsigned)(p >> 32) ^ d ^ k1; d = p; \
    k0 += 0x9E3779B9u; k1 += 0xBB67AE85u; }
  SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND SW_ROUND
  words[0] = a; words[1] = b; words[2] = c; words[3] = d;
}
SW_FUNCTION unsigned sw_random_word(long long key, long long step, unsigned long long element) {
  unsigned words[4];
  philox(words, key, step, element >> 2);
  const unsigned odd = 0u - (unsigned)(element & 1), high = 0u - (unsigned)(element >> 1 & 1);
  const unsigned first = words[0] ^ ((words[0] ^ words[1]) & odd);
  const unsigned second = words[2] ^ ((words[2] ^ words[3]) & odd);
  return first ^ ((first ^ second) & high);
}
SW_FUNCTION float sw_stochastic_round(float x, unsigned word) {
  return x != x ? x : bits_float((float_bits(x) + (word & 0xffffu)) & 0xffff0000u);
}
SW_FUNCTION double sw_uniform(long long key, long long step, long long element) {
  unsigned words[4];
  philox(words, key, step, element);
  return (int)(words[0] >> 8) * 0x1p-24;
}
/* Replicas of a weight each draw its first value, and libraries round log and cos differently from
   host to host. These two use only basic operations, which round alike everywhere.
   log(x) for x in [2^-32, 1]. It scales x to within sqrt(2) of 1, and sums the series of
   2 atanh((x - 1) / (x + 1)). */
SW_FUNCTION double unit_log(double x) {
  double halvings = 0;
  for (int bits = 32; bits > 0; bits /= 2) {
    const double scale = (double)(1ull << bits);
    const int fits = x * scale < 1.4142135623730951;
    x *= fits ? scale : 1;
    halvings += fits ? bits : 0;
  }
  const double ratio = (x - 1) / (x + 1);
  double series = 0;
  for (int power = 21; power > 0; power -= 2) series = series * (ratio * ratio) + 1.0 / power;
  return 2 * ratio * series - halvings * 0.6931471805599453;
}
/* cos(2 pi turns) for turns in [0, 1), as the Taylor series of the sine of at most a right angle. */
SW_FUNCTION double turn_cos(double turns) {
  const double angle = 6.283185307179586 * (sw_fabs(turns - 0.5) - 0.25);
  double series = 1;
  for (int power = 23; power > 1; power -= 2)
    series = 1 - series * (angle * angle * (1.0 / (power * (power - 1))));
  return angle * series;
}
SW_FUNCTION double sw_normal(long long key, long long step, long long element) {
  unsigned words[4];
  philox(words, key, step, element);
  return sw_sqrt(-2 * unit_log((words[0] + 1.0) * 0x1p-32)) * turn_cos(words[1] * 0x1p-32);
}
)";

}  // namespace shardwright::internal::codegen
