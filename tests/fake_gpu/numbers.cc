#include "tests/fake_gpu/numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>

#include "tests/fake_gpu/fake.h"

namespace fake_gpu {
namespace {

uint16_t bfloat16_bits(float value) {
  if (std::isnan(value)) return 0x7fff;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A float16 has a sign, 5 bits of exponent with a bias of 15, and 10 bits of fraction.
double float16_value(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  const double size = exponent == 31  ? (fraction == 0 ? INFINITY : NAN)
                      : exponent == 0 ? std::ldexp(fraction, -24)
                                      : std::ldexp(1024 + fraction, exponent - 25);
  return (bits & 0x8000) != 0 ? -size : size;
}

uint16_t float16_bits(double value) {
  if (std::isnan(value)) return 0x7fff;
  const double size = std::min(std::abs(value), 65536.0);
  const int exponent = std::max(std::ilogb(size), -14);
  // A fraction that rounds up to 2 carries into the exponent, and from the last one to infinity.
  const int steps = static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return (std::signbit(value) ? 0x8000 : 0) | (((exponent + 14) << 10) + steps);
}

}  // namespace

size_t size_of(FloatType type) {
  return type == FloatType::kFloat64 ? 8 : type == FloatType::kFloat32 ? 4 : 2;
}

double load(FloatType type, const std::byte* array, int64_t index) {
  if (type == FloatType::kFloat64) return reinterpret_cast<const double*>(array)[index];
  if (type == FloatType::kFloat32) return reinterpret_cast<const float*>(array)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(array)[index];
  if (type == FloatType::kFloat16) return float16_value(bits);
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

void store(FloatType type, std::byte* array, int64_t index, double value) {
  if (type == FloatType::kFloat64) {
    reinterpret_cast<double*>(array)[index] = value;
  } else if (type == FloatType::kFloat32) {
    reinterpret_cast<float*>(array)[index] = static_cast<float>(value);
  } else {
    reinterpret_cast<uint16_t*>(array)[index] = type == FloatType::kFloat16
                                                    ? float16_bits(value)
                                                    : bfloat16_bits(static_cast<float>(value));
  }
}

void* blas_symbol(const char* name) { return real_symbol(OPENBLAS_FILE, name); }

// BLAS is column-major, so it is asked for the transpose of the product.
template <typename T>
void multiply(int64_t m, int64_t n, int64_t k, const T* a, bool transposed_a, const T* b,
              bool transposed_b, T* c, bool accumulate) {
  using Gemm = void (*)(const char*, const char*, const int*, const int*, const int*, const T*,
                        const T*, const int*, const T*, const int*, const T*, T*, const int*);
  static const auto gemm =
      reinterpret_cast<Gemm>(blas_symbol(std::is_same_v<T, float> ? "sgemm_" : "dgemm_"));
  // Workers share the host's cores.
  static const auto set_threads =
      reinterpret_cast<void (*)(int)>(blas_symbol("omp_set_num_threads"));
  set_threads(1);
  const auto rows = static_cast<int>(m);
  const auto columns = static_cast<int>(n);
  const auto depth = static_cast<int>(k);
  const T alpha = 1;
  const T beta = accumulate ? 1 : 0;
  gemm(transposed_b ? "T" : "N", transposed_a ? "T" : "N", &columns, &rows, &depth, &alpha, b,
       transposed_b ? &depth : &columns, a, transposed_a ? &rows : &depth, &beta, c, &columns);
}

template void multiply(int64_t, int64_t, int64_t, const float*, bool, const float*, bool, float*,
                       bool);
template void multiply(int64_t, int64_t, int64_t, const double*, bool, const double*, bool, double*,
                       bool);

}  // namespace fake_gpu
