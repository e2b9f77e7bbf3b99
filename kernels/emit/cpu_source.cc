#include "kernels/emit/cpu_source.h"

#include <fmt/format.h>

#include "kernels/emit/c_text.h"
#include "kernels/emit/cpu_math.h"
#include "kernels/emit/draw_prelude.h"

namespace shardwright::internal::codegen {
namespace {

// The float32 exp, tanh and erf are inlined, since a call spills every vector register.
constexpr const char* kCpuPrelude = R"(
#define SW_FUNCTION static inline __attribute__((always_inline))
#define sw_fabs __builtin_fabs
#define sw_fabsf __builtin_fabsf
#define sw_sqrt __builtin_sqrt
#define sw_sqrtf __builtin_sqrtf
#define sw_floor __builtin_floor
#define sw_floorf __builtin_floorf
#define sw_ceil __builtin_ceil
#define sw_ceilf __builtin_ceilf
#define sw_rint __builtin_rint
#define sw_rintf __builtin_rintf
#define sw_trunc __builtin_trunc
#define sw_truncf __builtin_truncf
#define sw_fmod __builtin_fmod
#define sw_fmodf __builtin_fmodf
#define sw_copysign __builtin_copysign
#define sw_copysignf __builtin_copysignf
#if defined(__FMA__) || defined(__aarch64__)
#define sw_fmaf __builtin_fmaf
#else
#define sw_fmaf(a, b, c) ((a) * (b) + (c))
#endif
SW_FUNCTION unsigned float_bits(float x) { return (union { float f; unsigned u; }){.f = x}.u; }
SW_FUNCTION float bits_float(unsigned x) { return (union { float f; unsigned u; }){.u = x}.f; }
/* x = n ln 2 + r, with |r| <= ln 2 / 2. Returns exp(r) - 1 by its series. Adding 1.5 * 2^23 rounds
   to an integer, and leaves it in the low bits. */
SW_FUNCTION float reduced_expm1(float x, int* n) {
  const float shifted = sw_fmaf(x, 1.44269504f, 0x1.8p23f);
  const float whole = shifted - 0x1.8p23f;
  const float r = sw_fmaf(whole, 2.12194440e-4f, sw_fmaf(whole, -0.693359375f, x));
  *n = (int)(float_bits(shifted) - 0x4b400000u);
  float p = sw_fmaf(r, 1.0f / 5040, 1.0f / 720);
  p = sw_fmaf(p, r, 1.0f / 120);
  p = sw_fmaf(p, r, 1.0f / 24);
  p = sw_fmaf(p, r, 1.0f / 6);
  p = sw_fmaf(p, r, 0.5f);
  return sw_fmaf(p, r * r, r);
}
SW_FUNCTION float power_of_two(int n) { return bits_float((unsigned)(n + 127) << 23); }
/* 2^n is applied in two halves, so that overflow and underflow round as they should. A certain zero
   is masked instead, because a product that underflows is slow. NaN passes every comparison. */
SW_FUNCTION float sw_expf(float x) {
  const unsigned keep = x < -104.0f ? 0u : ~0u;
  const float low = bits_float(float_bits(x) & keep);
  int n;
  const float p = reduced_expm1(low > 89.0f ? 89.0f : low, &n) + 1.0f;
  return bits_float(float_bits(p * power_of_two(n >> 1) * power_of_two(n - (n >> 1))) & keep);
}
/* tanh |x| = t / (t + 2) with t = exp(2 |x|) - 1, which keeps its precision near zero. */
SW_FUNCTION float sw_tanhf(float x) {
  const float size = sw_fabsf(x);
  int n;
  const float p = reduced_expm1(2.0f * (size > 10.0f ? 10.0f : size), &n);
  const float t = sw_fmaf(p, power_of_two(n), power_of_two(n) - 1.0f);
  return __builtin_copysignf(t / (t + 2.0f), x);
}
/* Minimax fits of erf(x) / x - 1 in x^2 up to 1, and of log erfc(x) in x - 1 from there to 4, where
   erf rounds to 1. Both are computed, so that the loop has no branch. */
SW_FUNCTION float sw_erff(float x) {
  const float size = sw_fabsf(x) > 4.0f ? 4.0f : sw_fabsf(x);
  const float square = size * size;
  float p = sw_fmaf(square, -5.66015602e-4f, 4.92478954e-3f);
  p = sw_fmaf(p, square, -2.67177075e-2f);
  p = sw_fmaf(p, square, 0.112804115f);
  p = sw_fmaf(p, square, -0.376123548f);
  p = sw_fmaf(p, square, 0.128379121f);
  const float t = size - 1.0f;
  float q = sw_fmaf(t, -1.15041877e-3f, 9.02600028e-3f);
  q = sw_fmaf(q, t, -4.10259068e-2f);
  q = sw_fmaf(q, t, -0.843226969f);
  q = sw_fmaf(q, t, -2.63895845f);
  q = sw_fmaf(q, t, -1.84960556f);
  int n;
  const float tail = reduced_expm1(q, &n) + 1.0f;
  const float near = sw_fmaf(p, size, size);
  const float far = sw_fmaf(-tail, power_of_two(n), 1.0f);
  return __builtin_copysignf(size < 1.0f ? near : far, x);
}
)";

}  // namespace

std::string cpu_function(const Nest& nest) {
  std::string text =
      "(char* const* inputs, char* const* outputs, char* workspace, const long long* arguments,\n"
      "    long long block) {\n";
  for (int m = 0; m < nest.memories.size(); ++m) {
    const Memory& memory = nest.memories[m];
    if (memory.space != Space::kInput && memory.space != Space::kOutput) continue;
    text += fmt::format("  {0}* const {1} = ({0}*){2}[{3}];\n", c_type(memory.dtype),
                        memory_name(nest, m), memory.space == Space::kInput ? "inputs" : "outputs",
                        memory.place);
  }
  for (const Term& term : nest.terms) {
    if (term.code != Code::kArgument) continue;
    text += fmt::format("  const long long arg{0} = arguments[{0}];\n", term.integer);
  }
  return text + function_body(nest, DeviceKind::kCpu) + "}\n";
}

std::string cpu_file(std::span<const std::string> functions) {
  std::string text;
  for (size_t k = 0; k < functions.size(); ++k) {
    text += "\nvoid " + cpu_function_name(k) + functions[k];
  }
  const char* draw = text.find("draw(") == std::string::npos ? "" : kCpuDraw;
  return kCpuPrelude + library_functions(text) + kCommonPrelude + draw + text;
}

std::string cpu_function_name(size_t number) { return fmt::format("kernel{}", number); }

}  // namespace shardwright::internal::codegen
