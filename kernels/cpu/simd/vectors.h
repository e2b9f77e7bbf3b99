// Vectors of floats and doubles, and the functions on them that the compiler lacks.
//
// Every template of this folder takes an `Isa`, so that no two sources define the same function.
// It has the size and number of the vector registers, as `kBytes` and `kRegisters`; a vector of
// 64-bit integers, `Words`; and `multiply_low_halves`, the 64-bit products of their low 32 bits.
#pragma once

#include "kernels/cpu/simd/kernels.h"

namespace shardwright::internal::simd {

template <typename Isa, typename T>
struct Vectors {
  using Integer = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Vector [[gnu::vector_size(Isa::kBytes)]] = T;
  using Integers [[gnu::vector_size(Isa::kBytes)]] = Integer;

  static constexpr int64_t kLanes = Isa::kBytes / sizeof(T);
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  [[gnu::always_inline]] static Vector load(const T* from) {
    return reinterpret_cast<const Unaligned*>(from)->vector;
  }
  [[gnu::always_inline]] static void store(T* to, Vector vector) {
    reinterpret_cast<Unaligned*>(to)->vector = vector;
  }
  [[gnu::always_inline]] static Vector splat(T x) { return x - Vector{}; }

  // exp(x) for an x that is not far above 0, to about one rounding. NaN stays NaN. It gives 0 far
  // below the rounding of a sum that holds a 1, since arithmetic on subnormal numbers is slow.
  [[gnu::always_inline]] static Vector exp(Vector x) {
    constexpr T kNegligible = -2 * std::numeric_limits<T>::digits;
    const Reduced reduced = reduce(x);
    const Vector result = (series(reduced.rest) * reduced.rest + 1) * reduced.power_of_two;
    return x < kNegligible ? Vector{} : result;
  }

  // tanh |x| = t / (t + 2) with t = exp(2 |x|) - 1, which keeps its precision near zero.
  [[gnu::always_inline]] static Vector tanh(Vector x) {
    constexpr T kSaturated = 20;
    const Vector size = x < 0 ? -x : x;
    const Reduced reduced = reduce(2 * (size > kSaturated ? splat(kSaturated) : size));
    const Vector t =
        series(reduced.rest) * reduced.rest * reduced.power_of_two + (reduced.power_of_two - 1);
    return (x < 0 ? -t : t) / (t + 2);
  }

  // Each round interleaves the upper half of the rows with the lower half. That rotates the bits of
  // an element's (row, lane) number by one place, so log2(lanes) rounds swap row and lane.
  [[gnu::always_inline]] static void transpose(Vector* rows) {
    constexpr auto kEachLane = std::make_index_sequence<kLanes>();
#pragma GCC unroll 4
    for (int round = 1; round < kLanes; round *= 2) {
      Vector mixed[kLanes];
#pragma GCC unroll 8
      for (int64_t i = 0; i < kLanes / 2; ++i) {
        mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], kEachLane);
        mixed[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], kEachLane);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
    }
  }

 private:
  struct [[gnu::packed, gnu::may_alias]] Unaligned {
    Vector vector;
  };

  // exp(x) = power_of_two exp(rest), where |rest| <= ln 2 / 2.
  struct Reduced {
    Vector power_of_two;
    Vector rest;
  };

  [[gnu::always_inline]] static Reduced reduce(Vector x) {
    constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
    // Adding this rounds to an integer, and leaves it in the low bits, with the exponent's bias.
    constexpr T kRounder =
        T{1.5} * (Integer{1} << kFractionBits) + (std::numeric_limits<T>::max_exponent - 1);
    // ln 2 in two parts, of which the first has so few bits that its multiples are exact.
    constexpr T kLn2High = 0.693359375;
    constexpr T kLn2Low = -2.121944400546905827679e-4;
    constexpr T kLog2E = 1.442695040888963407360;
    const Vector rounded = x * kLog2E + kRounder;
    const Vector whole = rounded - kRounder;
    return {reinterpret_cast<Vector>(reinterpret_cast<Integers>(rounded) << kFractionBits),
            x - whole * kLn2High - whole * kLn2Low};
  }

  // Taylor's series of (exp(x) - 1) / x, from the term that is divided by kTerm! = kFactorial.
  template <int kTerm = 1, int64_t kFactorial = 1>
  [[gnu::always_inline]] static Vector series(Vector x) {
    constexpr int kTerms = sizeof(T) == 4 ? 7 : 13;
    if constexpr (kTerm == kTerms) {
      return splat(T{1} / kFactorial);
    } else {
      return series<kTerm + 1, (kTerm + 1) * kFactorial>(x) * x + T{1} / kFactorial;
    }
  }

  // a[kFirst], b[kFirst], a[kFirst + 1], b[kFirst + 1] and so on.
  template <size_t kFirst, size_t... kLane>
  [[gnu::always_inline]] static Vector interleave(Vector a, Vector b,
                                                  std::index_sequence<kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
    return __builtin_shuffle(a, b, Integers{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
  }
};

}  // namespace shardwright::internal::simd
