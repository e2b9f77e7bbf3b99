#include "kernels/emit/cpu_math.h"

#include <fmt/format.h>

#include <array>

namespace shardwright::internal::codegen {
namespace {

// glibc's scalar function and its vector ones all round differently. So GCC is told of a function
// "same_NAME" with vector forms, and each form calls glibc's widest. The forms get their names in
// assembly, since GCC would otherwise derive its own from the scalar one.
constexpr const char* kMacros = R"(
#if defined(__x86_64__) && !defined(__clang__)
#define SW_WIDTH(bytes, type) type __attribute__((vector_size(bytes)))
#define SW_FORM(type, name, v, bytes, symbol) \
  static __attribute__((used)) SW_WIDTH(bytes, type) name##_##bytes(SW_##v(SW_WIDTH(bytes, type) a, SW_WIDTH(bytes, type) b)) { \
    SW_WIDTH(SW_BYTES, type) x, y; \
    for (int i = 0; i < SW_BYTES / sizeof(type); ++i) \
      (void)(SW_##v(x[i] = a[i % (bytes / sizeof(type))], y[i] = b[i % (bytes / sizeof(type))])); \
    x = widest_##name(SW_##v(x, y)); \
    __builtin_memcpy(&a, &x, bytes); \
    return a; \
  } \
  __asm__(".set _ZGV" symbol #v "_same_" #name ", " #name "_" #bytes);
#if defined(__AVX512F__)
#define SW_BYTES 64
#define SW_WIDEST(two, four, eight) "eN" #eight
#elif defined(__AVX2__)
#define SW_BYTES 32
#define SW_WIDEST(two, four, eight) "dN" #four
#elif defined(__AVX__)
#define SW_BYTES 32
#define SW_WIDEST(two, four, eight) "cN" #four
#else
#define SW_BYTES 16
#define SW_WIDEST(two, four, eight) "bN" #two
#endif
#if SW_BYTES == 16
#define SW_WIDER(type, name, v, two, four, eight)
#elif SW_BYTES == 32
#define SW_WIDER(type, name, v, two, four, eight) SW_FORM(type, name, v, 32, SW_WIDEST(two, four, eight))
#else
#define SW_WIDER(type, name, v, two, four, eight) \
  SW_FORM(type, name, v, 32, "dN" #four) SW_FORM(type, name, v, 64, "eN" #eight)
#endif
#define SW_LIBRARY(type, name, v, two, four, eight) \
  __attribute__((const, nothrow, simd("notinbranch"), visibility("hidden"))) \
  type sw_##name(SW_##v(type, type)) __asm__("same_" #name); \
  SW_WIDTH(SW_BYTES, type) widest_##name(SW_##v(SW_WIDTH(SW_BYTES, type), SW_WIDTH(SW_BYTES, type))) \
      __asm__("_ZGV" SW_WIDEST(two, four, eight) #v "_" #name); \
  SW_FORM(type, name, v, 16, "bN" #two) SW_WIDER(type, name, v, two, four, eight) \
  static __attribute__((used)) type name##_1(SW_##v(type a, type b)) { \
    const SW_WIDTH(SW_BYTES, type) zero = {0}; \
    return widest_##name(SW_##v(a - zero, b - zero))[0]; \
  } \
  __asm__(".set same_" #name ", " #name "_1");
#else
#define SW_LIBRARY(type, name, v, two, four, eight) \
  __attribute__((const, nothrow)) type sw_##name(SW_##v(type, type)) __asm__(#name);
#endif
#define SW_v(a, b) a
#define SW_vv(a, b) a, b
)";

struct MathFunction {
  const char* name;
  const char* arguments = "v";
  bool has_float = true;  // The float32 exp, tanh and erf are the prelude's own.
};

constexpr std::array<MathFunction, 12> kFunctions = {{{"exp", "v", false},
                                                      {"tanh", "v", false},
                                                      {"log"},
                                                      {"erf", "v", false},
                                                      {"sin"},
                                                      {"cos"},
                                                      {"tan"},
                                                      {"atan"},
                                                      {"log1p"},
                                                      {"expm1"},
                                                      {"atan2", "vv"},
                                                      {"pow", "vv"}}};

}  // namespace

std::string library_functions(const std::string& code) {
  const auto calls = [&](const std::string& name) {
    return code.find("sw_" + name + "(") != std::string::npos;
  };
  std::string text = kMacros;
  for (const auto& [name, arguments, has_float] : kFunctions) {
    if (calls(name)) text += fmt::format("SW_LIBRARY(double, {}, {}, 2, 4, 8)\n", name, arguments);
    if (has_float && calls(std::string(name) + "f"))
      text += fmt::format("SW_LIBRARY(float, {}f, {}, 4, 8, 16)\n", name, arguments);
  }
  return text;
}

}  // namespace shardwright::internal::codegen
